"""A merged model equals peft's merge_and_unload, once transformers has opened it."""

import json
import shlex
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same, code_blocks, load, python, refused, save
from test_adapter_blocks import save_adapter

import lazyload

transformers = pytest.importorskip("transformers", minversion="5")
peft = pytest.importorskip("peft")

TEXT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
TEXT.update(num_attention_heads=4, num_key_value_heads=2)
VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "image_size": 8}
VISION.update(num_attention_heads=2, patch_size=4)
EXPERTS = {**TEXT, "num_local_experts": 11, "num_experts_per_tok": 2}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", {**TEXT, "attention_bias": True}),
    "tied": ("LlamaForCausalLM", {**TEXT, "tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "vocab_size": 40}),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "mixtral": ("MixtralForCausalLM", EXPERTS),
    "square experts": ("MixtralForCausalLM", {**EXPERTS, "intermediate_size": 16}),
    "gpt-oss": ("GptOssForCausalLM", {**EXPERTS, "intermediate_size": 16, "head_dim": 4}),
    "wide llama": ("LlamaForCausalLM", {**TEXT, **WIDE, "tie_word_embeddings": True}),
    "wide mixtral": ("MixtralForCausalLM", {**TEXT, **WIDE, "num_local_experts": 3}),
    "wide llava": (
        "LlavaForConditionalGeneration",
        {"text_config": {**TEXT, **WIDE}, "vision_config": VISION},
    ),
    "llava": ("LlavaForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION}),
}
ATTENTION, EMBEDDINGS = ["q_proj", "v_proj", "o_proj"], ["embed_tokens", "lm_head"]
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}
CASES = {
    "every linear layer": ("llama", {"target_modules": "all-linear"}),
    "patterns": ("llama", {**PATTERNS, "use_rslora": True}),
    "embeddings": ("llama", {"target_modules": EMBEDDINGS}),
    "copies": ("llama", {"modules_to_save": [*EMBEDDINGS, "input_layernorm"]}),
    "all biases": ("llama", {"bias": "all"}),
    "its layers' biases": ("llama", {"bias": "lora_only"}),
    "lora_bias": ("llama", {"lora_bias": True}),
    "tokens": ("llama", {"trainable_token_indices": [39, 3, 4]}),
    "tokens by layer": (
        "llama",
        {"trainable_token_indices": {"embed_tokens": [0], "lm_head": [7]}},
    ),
    "DoRA": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "resized": ("llama", {"tokens": 45}),
    "resized copies": ("llama", {"tokens": 45, "modules_to_save": EMBEDDINGS}),
    "resized targets": ("llama", {"tokens": 45, "target_modules": EMBEDDINGS}),
    "resized tokens": ("llama", {"tokens": 42, "trainable_token_indices": [40, 41]}),
    "tied head": ("tied", {"target_modules": ["lm_head"]}),
    "tied both": ("tied", {"target_modules": EMBEDDINGS}),
    "tied adapters": ("tied", {"target_modules": EMBEDDINGS, "ensure_weight_tying": True}),
    "tied, a copy of the head": ("tied", {"modules_to_save": ["lm_head"]}),
    "tied, a copy of the embeddings": ("tied", {"modules_to_save": ["embed_tokens"]}),
    "tied copies": ("tied", {"modules_to_save": EMBEDDINGS, "ensure_weight_tying": True}),
    "tied tokens": ("tied", {"trainable_token_indices": [1, 9]}),
    "tied and resized": ("tied", {"tokens": 45}),
    "tied, resized copies": ("tied", {"tokens": 45, "modules_to_save": EMBEDDINGS}),
    "tied, one resized copy": ("tied", {"tokens": 45, "modules_to_save": ["lm_head"]}),
    "fan_in_fan_out": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "Conv1D beside Linear": ("gpt2", {"target_modules": ["c_proj", "lm_head", "wpe"]}),
    "stacked experts": ("mixtral", {**STACKS, "rank_pattern": {"down_proj": 2}}),
    "experts by their old names": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "a copy of the experts": ("mixtral", {"modules_to_save": ["experts"]}),
    "square experts": ("square experts", STACKS),
    "transposed experts": ("gpt-oss", STACKS),
    "renamed towers": ("llava", {"modules_to_save": ["multi_modal_projector"]}),
    "a convolution": ("llava", {"target_modules": ["patch_embedding", "lm_head"]}),
    "DoRA on a convolution": ("llava", {"target_modules": ["patch_embedding"], "use_dora": True}),
}


def randomize(parameters):
    for parameter in parameters:
        parameter.data.normal_(std=0.2)


def open_model(folder):
    cls = getattr(
        transformers, json.loads((folder / "config.json").read_text())["architectures"][0]
    )
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def train(root, kind="llama", dtype=torch.bfloat16, tokens=None, **options):
    """Saves `base` and `lora`, and gives what peft makes of the two."""

    def base():
        model = open_model(root / "base")
        if tokens:
            model.resize_token_embeddings(tokens, mean_resizing=False)
        return model

    torch.manual_seed(0)
    cls = getattr(transformers, MODELS[kind][0])
    model = cls(cls.config_class(**json.loads(json.dumps(MODELS[kind][1]))))
    randomize(model.parameters())
    model.to(dtype).save_pretrained(root / "base")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = peft.LoraConfig(**{"r": 4, "target_modules": ATTENTION, **options})
        tuned = peft.get_peft_model(base(), config)
        randomize(p for p in tuned.parameters() if p.requires_grad)
        tuned.save_pretrained(root / "lora")
        return peft.PeftModel.from_pretrained(base(), root / "lora").merge_and_unload()


def assert_within_a_rounding(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        # A sum in float32 that is taken in another order differs by a rounding of its terms.
        step, terms = torch.finfo(tensor.dtype).eps, torch.finfo(torch.float32).eps
        torch.testing.assert_close(actual[name], tensor, rtol=step, atol=terms, msg=name)


def merge(root, source="base", **options):
    lazyload.convert(root / source, root / "out", **{"adapter": root / "lora", **options})
    return root / "out"


def save_step(root, name):
    """The base as a training job saves it: with the names and shapes that it has in memory."""
    import torch.distributed.checkpoint as dcp

    state = {"model": open_model(root / "base").state_dict()}
    dcp.save(state, checkpoint_id=root / name, no_dist=True)


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_tensors(path, change):
    save_file(change({k: v.clone() for k, v in load_file(path).items()}), path)


@pytest.mark.parametrize("case", CASES)
def test_the_merge_equals_pefts(tmp_path, case):
    kind, options = CASES[case]
    expected = train(tmp_path, kind, **options)
    assert_within_a_rounding(open_model(merge(tmp_path)).state_dict(), expected.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_merge_comes_before_the_cast(tmp_path, dtype):
    expected = train(tmp_path, dtype=dtype).double()
    merged = open_model(merge(tmp_path, dtype="float64"))
    assert all(torch.equal(t, t.to(dtype).double()) for t in merged.state_dict().values())
    assert_within_a_rounding(merged.to(dtype).state_dict(), expected.to(dtype).state_dict())


@pytest.mark.parametrize("case", ["stacked experts", "renamed towers", "tied head"])
def test_training_shards_take_a_config_and_an_adapter(tmp_path, case):
    kind, options = CASES[case]
    expected = train(tmp_path, kind, **options)
    save_step(tmp_path, "step")
    merged = open_model(merge(tmp_path, "step", config=tmp_path / "base"))
    assert_within_a_rounding(merged.state_dict(), expected.state_dict())


def wrapped_state(root):
    tuned = peft.PeftModel.from_pretrained(open_model(root / "base"), root / "lora")
    return {f"module.{name}": tensor for name, tensor in tuned.state_dict().items()}


@pytest.mark.parametrize(
    "case",
    [
        "DoRA",
        "copies",
        "tied both",
        "tied tokens",
        "lora_bias",
        "stacked experts",
        "renamed towers",
    ],
)
def test_a_model_that_was_saved_inside_peft_takes_its_adapter_once(tmp_path, case):
    kind, options = CASES[case]
    expected = train(tmp_path, kind, **options)
    save(wrapped_state(tmp_path), tmp_path / "step.pt")
    merged = open_model(merge(tmp_path, "step.pt", config=tmp_path / "base"))
    assert_within_a_rounding(merged.state_dict(), expected.state_dict())


def test_a_source_with_pefts_layers_needs_a_base_and_its_own_adapter(tmp_path):
    train(tmp_path)
    save(wrapped_state(tmp_path), tmp_path / "step.pt")
    with refused("holds peft's layers", "as --adapter"):
        merge(tmp_path, "step.pt", config=tmp_path / "base", adapter=None)
    with refused("without the weights of its base"):
        merge(tmp_path, "lora", config=tmp_path / "base")
    train(tmp_path, r=8)
    with refused("differ in .*lora_A"):
        merge(tmp_path, "step.pt", config=tmp_path / "base")


def test_an_adapter_beside_the_source_is_merged_or_pointed_out(tmp_path, caplog):
    train(tmp_path)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "base" / name).write_bytes((tmp_path / "lora" / name).read_bytes())
    merge(tmp_path, adapter=tmp_path / "base")
    assert "neither merged nor copied" not in caplog.text
    merge(tmp_path, force=True)
    assert "neither merged nor copied" in caplog.text


@pytest.mark.parametrize("case", ["every linear layer", "DoRA", "embeddings", "tokens"])
def test_ranks_are_cut_from_the_merged_model(tmp_path, case):
    expected = train(tmp_path, **CASES[case][1])
    expected.save_pretrained(tmp_path / "merged")
    lazyload.convert(tmp_path / "base", tmp_path / "split", world_size=2)
    merge(tmp_path, "split")
    for rank in range(2):
        wanted = load(tmp_path / "merged", rank, world_size=2)
        assert_within_a_rounding(load(tmp_path / "out", rank), wanted)


@pytest.mark.parametrize(
    ("kind", "options", "scheme"),
    [
        ("wide llama", {"use_dora": True}, "fp8"),
        ("wide llama", {}, "fp8-block"),
        ("wide mixtral", STACKS, "w4a16"),
        ("wide llava", {}, "w8a16"),
    ],
    ids=["DoRA", "blocks", "experts", "towers"],
)
def test_one_pass_gives_what_merging_and_then_quantizing_does(tmp_path, kind, options, scheme):
    train(tmp_path, kind, **options)
    save_step(tmp_path, "step")
    lazyload.convert(merge(tmp_path), tmp_path / "twice", quantize=scheme)
    once = merge(tmp_path, "step", config=tmp_path / "base", quantize=scheme, force=True)
    is_tied = MODELS[kind][1].get("tie_word_embeddings")  # a training job stores the head too
    assert_same(load(once), load(tmp_path / "twice"), ignore=["lm_head.weight"] if is_tied else [])
    configs = [json.loads((f / "config.json").read_text()) for f in (once, tmp_path / "twice")]
    assert configs[0] == configs[1]
    open_model(once)


def test_the_command_that_the_docs_start_with(tmp_path):
    expected = train(tmp_path, "wide llama")
    expected.save_pretrained(tmp_path / "merged")
    lazyload.convert(tmp_path / "merged", tmp_path / "expected", quantize="w4a16")
    save_step(tmp_path, "run/checkpoint-500")
    python("-m", *shlex.split(code_blocks("docs/export.md", "sh")[0]), cwd=tmp_path)
    tokens = torch.arange(8)[None]
    served, wanted = (open_model(tmp_path / name)(tokens).logits for name in ("served", "expected"))
    assert torch.equal(served, wanted)


def test_zeros_flat_partitions_take_an_adapter(tmp_path, samples):
    folder = samples / "layouts" / "deepspeed_zero3_dp2"
    expected, factors = load(folder / "whole.safetensors"), {}
    for name in (name for name, tensor in expected.items() if tensor.dim() == 2):
        rows, columns = expected[name].shape
        a, b, layer = torch.randn(2, columns), torch.randn(rows, 2), name[: -len(".weight")]
        factors.update({f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b})
        expected[name] = expected[name].clone().add_(b @ a)
    save_adapter(tmp_path / "lora", factors, lora_alpha=2)
    assert factors
    assert_within_a_rounding(load(merge(tmp_path, folder / "ckpt")), expected)


def test_all_three_may_be_urls(tmp_path, server):
    expected = train(tmp_path)
    lazyload.convert(
        f"{server.url}/base/model.safetensors",
        tmp_path / "out",
        config=f"{server.url}/base/config.json",
        adapter=f"{server.url}/lora/adapter_config.json",
    )
    assert_within_a_rounding(open_model(tmp_path / "out").state_dict(), expected.state_dict())


@pytest.mark.parametrize("model_type", ["gpt2", "unheard_of"])
def test_a_file_without_the_models_prefix_takes_an_adapter(tmp_path, model_type):
    expected = train(tmp_path, "gpt2", target_modules=["c_proj"])
    weights = tmp_path / "base" / "model.safetensors"
    edit_tensors(weights, lambda own: {k.partition(".")[2]: v for k, v in own.items()})
    edit(tmp_path / "base" / "config.json", model_type=model_type)
    edit(merge(tmp_path) / "config.json", model_type="gpt2")
    assert_within_a_rounding(open_model(tmp_path / "out").state_dict(), expected.state_dict())


def test_an_adapter_with_the_names_of_an_earlier_transformers_is_merged(tmp_path):
    train(tmp_path, "mixtral", target_modules=["q_proj"])
    factors = {}
    for expert in range(11):
        for layer, (rows, columns) in {"w1": (24, 16), "w2": (16, 24), "w3": (24, 16)}.items():
            name = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.{layer}"
            factors[f"{name}.lora_A.weight"] = torch.randn(4, columns)
            factors[f"{name}.lora_B.weight"] = torch.randn(rows, 4)
    save_file(factors, tmp_path / "lora" / "adapter_model.safetensors")
    expected = load_file(tmp_path / "base" / "model.safetensors")
    for key in (key for key in factors if "lora_A" in key):
        name = key[len("base_model.model.") :].replace(".lora_A", "")
        expected[name] += 2 * factors[key.replace("lora_A", "lora_B")] @ factors[key]
    assert_within_a_rounding(load(merge(tmp_path)), expected)


@pytest.mark.parametrize("case", ["patterns", "fan_in_fan_out", "tied, a copy of the embeddings"])
def test_a_model_that_transformers_lacks_is_merged_by_its_stored_names(tmp_path, case):
    kind, options = CASES[case]
    expected = train(tmp_path, kind, **options)
    edit(tmp_path / "base" / "config.json", model_type="unheard_of")
    edit(merge(tmp_path) / "config.json", model_type=expected.config.model_type)
    assert_within_a_rounding(open_model(tmp_path / "out").state_dict(), expected.state_dict())


def test_the_adapters_tokenizer_replaces_the_bases_and_the_adapter_is_not_copied(tmp_path):
    train(tmp_path)
    stale = "tokenizer_config.json", "special_tokens_map.json", "chat_template.json"
    for name in (*stale, "tokenizer.model"):
        (tmp_path / "base" / name).write_text("{}")
    (tmp_path / "lora" / "chat_template.jinja").write_text("new")
    (tmp_path / "lora" / "tokenizer_config.json").write_text('{"pad_token": "<new>"}')
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "base" / name).write_bytes((tmp_path / "lora" / name).read_bytes())
    out = merge(tmp_path)
    configs = {"config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.model"}
    assert {path.name for path in out.iterdir()} == {
        "model.safetensors",
        "chat_template.jinja",
        *configs,
    }
    assert "<new>" in (out / "tokenizer_config.json").read_text()


def test_a_change_to_tied_embeddings_is_pointed_out(tmp_path, caplog):
    train(tmp_path, "tied", target_modules=["lm_head"])
    merge(tmp_path)
    assert "the adapter of lm_head.weight changes both" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options", "phrase"),
    [
        ("llama", {"init_lora_weights": "pissa"}, "'pissa'.*changed base"),
        ("llama", {"init_lora_weights": "olora"}, "'olora'.*changed base"),
        ("llama", {"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ("llama", {"target_modules": ["embed_tokens"], "use_dora": True}, "DoRA.*embed_tokens"),
        ("gpt2", {"target_modules": ["c_attn"], "use_dora": True}, "DoRA.*c_attn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_merged_is_refused_by_name(tmp_path, kind, options, phrase):
    train(tmp_path, kind, **options)
    with refused(phrase):
        merge(tmp_path)
    assert not (tmp_path / "out").exists()


def test_square_experts_of_an_early_peft_are_refused(tmp_path):
    train(tmp_path, "square experts", **STACKS)
    edit(tmp_path / "lora" / "adapter_config.json", peft_version="0.17.1")
    with refused("down_proj' are square"):
        merge(tmp_path)


def test_half_a_resized_vocabulary_is_refused(tmp_path):
    train(tmp_path, tokens=45)
    weights = tmp_path / "lora" / "adapter_model.safetensors"
    edit_tensors(weights, lambda own: {k: v for k, v in own.items() if "lm_head" not in k})
    with refused("embed_tokens.weight another number of rows, but not lm_head.weight"):
        merge(tmp_path)
