"""Saved names, wrappers and new weights. transformers and diffusers give the answers."""

import copy
import json

import pytest
import torch
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from support import assert_same, refused, save
from torch import nn

import lazyload

transformers = pytest.importorskip("transformers")

from tiny_models import IS_VERSION_4, save_tiny  # noqa: E402

CAUSAL = transformers.AutoModelForCausalLM
needs_5 = pytest.mark.skipif(IS_VERSION_4, reason="this transformers has no such mapping")


def on_meta(folder, cls=CAUSAL, **changes):
    config = transformers.AutoConfig.from_pretrained(folder, **changes)
    with torch.device("meta"):
        return getattr(cls, "from_config", cls)(config).eval()


def tensors_of(model):
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: getattr(t, "full_tensor", t.detach)() for name, t in named}


def edit(folder, change):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    save_tiny("MixtralForCausalLM", folder, max_shard_size="1GB")
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("LlamaForCausalLM", folder, max_shard_size="1GB", tie_word_embeddings=True)
    return folder


@pytest.mark.parametrize(
    "name", ["LlavaForConditionalGeneration", "Gemma2ForCausalLM", "BertForMaskedLM"]
)
@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_model_without_values_becomes_from_pretraineds(tmp_path, caplog, name, is_emptied):
    if IS_VERSION_4 and is_emptied and name.startswith("Bert"):
        pytest.skip("this transformers does not declare the tie of a bias, which to_empty undoes")
    cls = save_tiny(name, tmp_path)
    model = on_meta(tmp_path, cls)
    lazyload.load_into(model.to_empty(device="cpu") if is_emptied else model, tmp_path)
    assert_same(tensors_of(model), tensors_of(cls.from_pretrained(tmp_path)))
    assert "before" not in caplog.text  # "give them values before the model runs"


def test_an_emptied_model_may_have_got_a_head_or_a_parent_since(llama):
    for cls in (CAUSAL, transformers.AutoModelForSequenceClassification):
        model = on_meta(llama, cls).to_empty(device="cpu")
        model.model.rotary_emb.inv_freq.data.fill_(torch.nan)
        if cls is not CAUSAL:
            model.score.reset_parameters()
        parent = nn.ModuleDict({"lm": model, "value": nn.Linear(2, 2)})
        missing, _ = lazyload.load_into(parent, llama, strict=False, rename={"^": "lm."})
        assert "lm.lm_head.weight" not in missing
        assert_same(tensors_of(model.model), tensors_of(CAUSAL.from_pretrained(llama).model))


def test_a_deep_copy_keeps_its_statistics_and_its_own_head(llama, tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    trained = transformers.ResNetModel(config)
    trained(torch.randn(2, 3, 16, 16))
    average = copy.deepcopy(trained).double()
    path = save({name: p.detach() for name, p in trained.named_parameters()}, tmp_path / "a.pt")
    lazyload.load_into(average, path, strict=False)
    assert_same(tensors_of(average), tensors_of(trained.double()))

    model = copy.deepcopy(CAUSAL.from_pretrained(llama))
    model.lm_head = nn.Linear(*model.lm_head.weight.shape[::-1], bias=False)
    assert lazyload.load_into(model, llama, strict=False) == (["lm_head.weight"], [])


@pytest.mark.parametrize("factor", [1, 4])
def test_a_scaled_table_is_not_computed_again_in_silence(llama, caplog, factor):
    model = copy.deepcopy(CAUSAL.from_pretrained(llama))
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq / factor
    lazyload.load_into(model.bfloat16(), llama)
    assert ("do it again: model.rotary_emb.inv_freq" in caplog.text) == (factor > 1)


def test_the_base_models_prefix_both_ways(llama, tmp_path, mixtral, caplog):
    base = on_meta(mixtral, transformers.AutoModel)
    assert lazyload.load_into(base, mixtral) == ([], [])
    assert "this head is not loaded: lm_head.weight" in caplog.text
    assert_same(tensors_of(base), tensors_of(CAUSAL.from_pretrained(mixtral).model))

    transformers.AutoModel.from_pretrained(llama).save_pretrained(tmp_path)
    lazyload.load_into(model := on_meta(llama), tmp_path)
    assert_same(tensors_of(model), tensors_of(CAUSAL.from_pretrained(llama)))


@needs_5
def test_names_that_the_framework_ignores_are_no_error(tmp_path):
    save_tiny("GPT2LMHeadModel", tmp_path, max_shard_size="1GB")
    edit(tmp_path, lambda state: {**state, "transformer.h.0.attn.bias": torch.ones(4)})
    assert lazyload.load_into(on_meta(tmp_path), tmp_path) == ([], [])
    edit(tmp_path, lambda state: {**state, "transformer.h.0.attn.other": torch.ones(4)})
    with refused("Unexpected in the checkpoint: transformer.h.0.attn.other\n"):
        lazyload.load_into(on_meta(tmp_path), tmp_path)


@needs_5
def test_a_missing_expert_is_neither_advised_away_nor_made_up(mixtral, tmp_path):
    state = load_file(mixtral / "model.safetensors")
    del state["model.layers.1.block_sparse_moe.experts.2.w3.weight"]
    path, model = save(state, tmp_path / "a.pt"), on_meta(mixtral)
    with refused("Missing.*layers.1.mlp.experts.gate_up_proj", "may be the model's") as caught:
        lazyload.load_into(model, path)
    assert "strict=False" not in str(caught.value)
    lazyload.load_into(model, path, strict=False)
    assert model.model.layers[1].mlp.experts.gate_up_proj.is_meta


def test_a_rename_is_advised_through_the_frameworks_mapping(mixtral, tmp_path):
    state = {f"net.{k}": v for k, v in load_file(mixtral / "model.safetensors").items()}
    with refused(r"Pass rename={'\^net\\\\.': ''}, with which \d+ more names would match.$"):
        lazyload.load_into(on_meta(mixtral), save(state, tmp_path / "a.pt"))


@needs_5
def test_conversions_that_cannot_stay_lazy_and_those_that_keep_the_name(tmp_path):
    from transformers import conversion_mapping, core_model_loading

    class Sorted(core_model_loading.ConversionOps):
        def convert(self, tensors, source_patterns, target_patterns, **_):
            return {target_patterns[0]: tensors[source_patterns[0]][0].sort(0).values}

    class Odd(transformers.LlamaForCausalLM):
        pass

    steps = {"q_proj.weight": core_model_loading.PermuteForRope(), "up_proj.weight": Sorted()}
    converters = [core_model_loading.WeightConverter(k, k, [op]) for k, op in steps.items()]
    conversion_mapping.register_checkpoint_conversion_mapping("Odd", converters, overwrite=True)
    save_tiny("LlamaForCausalLM", tmp_path)
    expected, name = Odd.from_pretrained(tmp_path), "model.layers.0.mlp.up_proj.weight"
    assert not torch.equal(
        expected.state_dict()[name], CAUSAL.from_pretrained(tmp_path).state_dict()[name]
    )
    for path in (tmp_path, save(expected.state_dict(), tmp_path / "last.pt")):
        lazyload.load_into(model := on_meta(tmp_path, Odd), path)
        assert_same(tensors_of(model), tensors_of(expected))


def wrap(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layers = model.model.layers
    layers[0] = torch.compile(checkpoint_wrapper(layers[0]), backend="eager")
    layers[1].self_attn = checkpoint_wrapper(layers[1].self_attn)
    return torch.compile(nn.DataParallel(model), backend="eager")


def test_wrappers_are_seen_through(mixtral, tmp_path):
    expected = CAUSAL.from_pretrained(mixtral)
    plain = save(expected.state_dict(), tmp_path / "plain.pt")
    wrapped = save(wrap(copy.deepcopy(expected)).state_dict(), tmp_path / "wrapped.pt")
    replicated = save(nn.DataParallel(expected).state_dict(), tmp_path / "replicated.pt")
    for path in (mixtral, plain, wrapped, replicated):
        model = on_meta(mixtral)
        tensors = dict((*model.named_parameters(), *model.named_buffers()))
        assert lazyload.load_into(wrap(model), path) == ([], [])
        assert_same({name: t.detach() for name, t in tensors.items()}, tensors_of(expected))


def test_a_model_inside_a_module_inside_a_training_state(mixtral, tmp_path):
    published = {f"lm.{k}": v for k, v in load_file(mixtral / "model.safetensors").items()}
    model = nn.ModuleDict({"lm": on_meta(mixtral)})
    state = {"model": torch.compile(model, backend="eager"), "step": 0}
    lazyload.load_into(state, save({"model": published, "step": 5}, tmp_path / "a.pt"))
    assert_same(tensors_of(model.lm), tensors_of(CAUSAL.from_pretrained(mixtral)))
    assert state["step"] == 5


def test_a_new_head_follows_the_seed_and_is_reported(llama, caplog):
    cls, heads = transformers.AutoModelForSequenceClassification, []
    with refused("Missing from the checkpoint: score.weight", "Pass strict=False"):
        lazyload.load_into(on_meta(llama, cls), llama)
    for seed in (1, 1, None, 2):
        if seed:
            torch.manual_seed(seed)
        model = on_meta(llama, cls, num_labels=50, initializer_range=0.5)
        assert lazyload.load_into(model, llama, strict=False) == (["score.weight"], [])
        heads.append(model.score.weight)
    assert [torch.equal(heads[0], head) for head in heads] == [True, True, False, False]
    assert heads[0].std().item() == pytest.approx(0.5, rel=0.1)
    assert "initialised as the model does, so train them: score.weight" in caplog.text
    assert_same(tensors_of(model.model), tensors_of(CAUSAL.from_pretrained(llama).model))


def test_two_models_get_different_heads(llama, tmp_path):
    state = load_file(llama / "model.safetensors")
    path = save({"a": state, "b": state}, tmp_path / "a.pt")
    flat = save({f"{key}.{n}": state[n] for key in "ab" for n in state}, tmp_path / "flat.pt")
    for kind, file in ((dict, path), (nn.ModuleDict, flat)):
        cls = transformers.AutoModelForSequenceClassification
        models = kind({key: on_meta(llama, cls) for key in "ab"})
        lazyload.load_into(models, file, strict=False)
        assert not torch.equal(models["a"].score.weight, models["b"].score.weight)


def test_what_has_values_or_is_in_another_file_is_not_initialised(llama):
    trained = copy.deepcopy(CAUSAL.from_pretrained(llama))
    before = trained.model.norm.weight.clone()
    lazyload.load_into(trained, llama, strict=False, exclude="model.norm.*")
    assert torch.equal(trained.model.norm.weight, before)

    stage = on_meta(llama)
    lazyload.load_into(stage, llama, strict=False, include="model.layers.0.*")
    assert all(p.is_meta == ("layers.0." not in name) for name, p in stage.named_parameters())


@pytest.mark.parametrize(
    "name", ["LlamaForCausalLM", "BertForMaskedLM", "BartForConditionalGeneration"]
)
def test_a_larger_vocabulary(tmp_path, name):
    cls = save_tiny(name, tmp_path)
    old = tensors_of(cls.from_pretrained(tmp_path))
    model = on_meta(tmp_path, cls, vocab_size=300, pad_token_id=299)
    with refused(r"Missing from the checkpoint: \S+\[(:, )?256:\]", "Pass strict=False"):
        lazyload.load_into(model, tmp_path)
    missing, _ = lazyload.load_into(model, tmp_path, strict=False)
    assert all(name.endswith("256:]") for name in missing)
    for key, tensor in tensors_of(model).items():
        assert torch.equal(tensor[tuple(map(slice, old[key].shape))], old[key])
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    assert table.weight[256:299].std().item() == pytest.approx(0.02, rel=0.1)
    assert not table.weight[299].any()
    assert getattr(head, "bias", None) is None or not head.bias[256:].any()
    with refused("shape"):
        lazyload.load_into(on_meta(tmp_path, cls, vocab_size=200), tmp_path, strict=False)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_added_rows_that_have_values_keep_them(llama, dtype):
    model = CAUSAL.from_config(transformers.AutoConfig.from_pretrained(llama, vocab_size=260))
    expected = torch.cat([CAUSAL.from_pretrained(llama).lm_head.weight, model.lm_head.weight[256:]])
    lazyload.load_into(model, llama, strict=False, dtype=dtype)
    assert torch.equal(model.lm_head.weight.float(), expected)


def start_on_ranks(rank, llama):
    from torch.distributed.fsdp import fully_shard

    found, cls = [], transformers.AutoModelForSequenceClassification
    for options in ({}, {"concurrency": None}):
        for shard in (fully_shard, lambda model: model):
            model = shard(on_meta(llama, cls, vocab_size=400))
            torch.manual_seed(7 + rank)
            lazyload.load_into(model, llama, strict=False, **options)
            found.append({name: t.tolist() for name, t in tensors_of(model).items()})
    replicated = nn.parallel.DistributedDataParallel(CAUSAL.from_config(model.config))
    lazyload.load_into(replicated, llama, strict=False)
    return found, replicated.module.model.norm.weight.tolist()


def test_ranks_with_different_seeds_agree_on_new_weights(llama):
    alone = on_meta(llama, transformers.AutoModelForSequenceClassification, vocab_size=400)
    torch.manual_seed(7)
    lazyload.load_into(alone, llama, strict=False)
    expected = {name: t.tolist() for name, t in tensors_of(alone).items()}
    outcomes = run_ranks(start_on_ranks, llama, size=3, seconds=600)
    assert [outcome.error for outcome in outcomes] == [""] * 3
    for found, norm in (outcome.value for outcome in outcomes):
        assert found[0] == found[1] == expected
        assert found[2] == found[3] == outcomes[0].value[0][2]
        assert norm == expected["model.norm.weight"]


def test_diffusers_old_names_and_computed_buffers(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 8}
    models = {
        "vae": diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4),
        "dit": diffusers.DiTTransformer2DModel(**sizes),
    }
    assert dict(models["dit"].named_buffers()).keys() - models["dit"].state_dict().keys()
    for name, saved in models.items():
        saved.save_pretrained(tmp_path / name)
        state = saved.state_dict()
        if name == "vae":
            state = {
                k.replace("to_q", "query").replace("to_out.0", "proj_attn"): state[k] for k in state
            }
        save_file(state, tmp_path / name / "diffusion_pytorch_model.safetensors")
        with torch.device("meta"):
            model = type(saved).from_config(
                json.loads((tmp_path / name / "config.json").read_text())
            )
        lazyload.load_into(model, tmp_path / name)
        assert_same(tensors_of(model), tensors_of(type(saved).from_pretrained(tmp_path / name)))
