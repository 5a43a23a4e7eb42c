"""A peft model takes its base and its adapter in two calls. peft gives the answers."""

import pytest
import torch
from ranks import run_ranks
from support import refused, save

import lazyload

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from tiny_models import save_tiny  # noqa: E402

CAUSAL = transformers.AutoModelForCausalLM
LORA = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
CONFIGS = {
    "lora": lambda **more: peft.LoraConfig(**LORA, **more),
    "gaussian": lambda: peft.LoraConfig(**LORA, init_lora_weights="gaussian"),
    "dora": lambda: peft.LoraConfig(**LORA, use_dora=True),
    "copied head": lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head", "norm"]),
    "embedding": lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["embed_tokens"]),
}
OTHERS = {
    "ia3": lambda: peft.IA3Config(**LORA, feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    save_tiny("MixtralForCausalLM", folder, tie_word_embeddings=True)
    return folder


def build(folder, device="meta", cls=CAUSAL, **changes):
    with torch.device(device):
        return cls.from_config(transformers.AutoConfig.from_pretrained(folder, **changes))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(3, 11)[None]).logits


def train(base, config, folder):
    model = peft.get_peft_model(CAUSAL.from_pretrained(base), config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 9 * parameter.requires_grad)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_new_adapter_starts_as_pefts_does(base, kind, caplog):
    model = peft.get_peft_model(build(base), CONFIGS[kind]())
    assert lazyload.load_into(model, base) == ([], [])
    assert not [record for record in caplog.records if record.name == "lazyload"]
    expected = peft.get_peft_model(CAUSAL.from_pretrained(base), CONFIGS[kind]())
    assert torch.equal(logits(model), logits(expected))
    for (name, own), theirs in zip(model.named_parameters(), expected.parameters()):
        assert own.requires_grad == theirs.requires_grad
        if "lora_A" in name or "lora_embedding_B" in name:
            assert own.std().item() == pytest.approx(theirs.std().item(), rel=0.2)
        else:
            assert torch.equal(own, theirs), name


@pytest.mark.parametrize("kind", [*CONFIGS, *OTHERS])
def test_base_and_adapter_in_either_order(base, tmp_path, kind):
    config = {**CONFIGS, **OTHERS}[kind]
    trained = train(base, config(), tmp_path / "adapter")
    whole = save(trained.state_dict(), tmp_path / "whole.pt")
    for device, paths in (
        ("meta", [base, tmp_path / "adapter"]),
        ("meta", [tmp_path / "adapter", base]),
        ("cpu", [tmp_path / "adapter", base]),
        ("meta", [whole]),
    ):
        model = peft.get_peft_model(build(base, device), config())
        for path in paths:
            assert lazyload.load_into(model, path) == ([], [])
        assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize("kind", ["lora", "copied head", "embedding"])
@pytest.mark.parametrize("is_emptied_first", [False, True])
def test_an_emptied_model_gets_back_its_tie_and_tables(base, tmp_path, kind, is_emptied_first):
    trained, model = train(base, CONFIGS[kind](), tmp_path), build(base)
    if is_emptied_first:
        model = peft.get_peft_model(model.to_empty(device="cpu"), CONFIGS[kind]())
    else:
        model = peft.get_peft_model(model, CONFIGS[kind]()).to_empty(device="cpu")
    for path in (base, tmp_path):
        assert lazyload.load_into(model, path) == ([], [])
    assert torch.equal(logits(model), logits(trained))


def test_copies_that_peft_itself_has_filled(base, tmp_path, caplog):
    trained = train(base, CONFIGS["copied head"](), tmp_path)
    model = peft.PeftModel.from_pretrained(build(base), tmp_path, low_cpu_mem_usage=True)
    lazyload.load_into(model, base)
    assert torch.equal(model.lm_head.weight, trained.lm_head.weight)
    assert "loses them on the meta device" in caplog.text
    lazyload.load_into(peft.get_peft_model(build(base, "cpu"), CONFIGS["copied head"]()), base)
    assert "load it again" not in caplog.text
    lazyload.load_into(peft.PeftModel.from_pretrained(build(base, "cpu"), tmp_path), base)
    assert "load it again: " in caplog.text


@pytest.mark.parametrize(
    "more", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [5]}]
)
def test_an_adapter_that_was_saved_with_its_embeddings(base, tmp_path, more):
    trained = train(base, CONFIGS["lora"](**more), tmp_path)
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    model = peft.get_peft_model(build(base), CONFIGS["lora"](**more))
    for path in (base, tmp_path):
        assert lazyload.load_into(model, path) == ([], [])
    assert torch.equal(logits(model), logits(trained))


def test_no_part_of_an_adapter_is_advised_away(base, tmp_path):
    train(base, CONFIGS["dora"](), tmp_path)
    with refused("Unexpected.*lora_magnitude_vector", "PeftConfig.from_pretrained") as caught:
        lazyload.load_into(peft.get_peft_model(build(base), CONFIGS["lora"]()), tmp_path)
    assert "strict=False" not in str(caught.value)


def test_a_base_that_peft_has_rearranged_or_merged_into_is_refused(base):
    swapped = CONFIGS["lora"](layer_replication=[[1, 2], [0, 1]])
    with refused("layer_replication", "before the adapter is added"):
        lazyload.load_into(peft.get_peft_model(build(base), swapped), base)
    model = peft.get_peft_model(build(base, "cpu"), CONFIGS["lora"]())
    model.merge_adapter()
    with refused("unmerge_adapter"):
        lazyload.load_into(model, base)
    model.unmerge_adapter()
    assert lazyload.load_into(model, base) == ([], [])


def test_an_adapter_that_was_added_in_place(base, tmp_path):
    trained = train(base, CONFIGS["lora"](), tmp_path)
    model = peft.inject_adapter_in_model(CONFIGS["lora"](), build(base), "mine")
    lazyload.load_into(model, base)
    assert torch.equal(logits(model), logits(CAUSAL.from_pretrained(base)))
    lazyload.load_into(model, tmp_path)
    assert torch.equal(logits(model), logits(trained))


def test_an_adapter_may_have_the_name_of_a_layer(base, tmp_path):
    trained = train(base, CONFIGS["lora"](), tmp_path)
    model = peft.get_peft_model(build(base), CONFIGS["lora"](), "0")
    model.add_adapter("1", CONFIGS["lora"]())
    for path in (base, tmp_path):
        assert lazyload.load_into(model, path) == ([], [])
    assert torch.equal(logits(model), logits(trained))


def test_a_new_head_and_new_rows_equal_their_copies(base):
    config = peft.LoraConfig(**{**LORA, "task_type": "SEQ_CLS"}, modules_to_save=["embed_tokens"])
    inner = build(base, cls=transformers.AutoModelForSequenceClassification, vocab_size=260)
    lazyload.load_into(peft.get_peft_model(inner, config), base, strict=False)
    for wrapper in (inner.score, inner.model.embed_tokens):
        assert wrapper.original_module.weight[-2:].std().item() == pytest.approx(0.02, rel=0.3)
        assert torch.equal(wrapper.original_module.weight, wrapper.modules_to_save.default.weight)


def test_what_would_give_other_results_is_refused_or_named(base, tmp_path, caplog):
    train(base, CONFIGS["lora"](lora_alpha=32), tmp_path)
    with refused("lora_alpha=32", "has 8"):
        lazyload.load_into(peft.get_peft_model(build(base), CONFIGS["lora"]()), tmp_path)
    wider = peft.LoraConfig(target_modules=["q_proj", "k_proj", "v_proj"], lora_alpha=32)
    with refused("Missing.*k_proj.lora_A"):
        lazyload.load_into(peft.get_peft_model(build(base), wider), tmp_path)
    model = peft.get_peft_model(build(base, "cpu"), CONFIGS["lora"](init_lora_weights="pissa"))
    with refused("pissa", "before the adapter is added"):
        lazyload.load_into(model, base)
    lazyload.load_into(peft.get_peft_model(build(base, "cpu"), CONFIGS["dora"]()), base)
    assert "earlier weights" in caplog.text
    emptied = peft.get_peft_model(build(base), CONFIGS["lora"]()).to_empty(device="cpu")
    lazyload.load_into(emptied, base)
    assert "before it runs: base_model.model.model.layers.0.self_attn.q_proj.lora_A" in caplog.text


def step_on_ranks(rank, base, adapter):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(rank)
    model = peft.get_peft_model(build(base), CONFIGS["copied head"]())
    for layer in model.get_base_model().model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    lazyload.load_into(model, base)
    first, ids, losses = logits(model).tolist(), torch.arange(3, 11)[None], []
    for _ in range(3):
        losses.append(model(input_ids=ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[0] > losses[1] > losses[2]
    lazyload.load_into(model, adapter)
    # Worked out here, since the number of threads decides how a product rounds.
    plain = CAUSAL.from_pretrained(base)
    assert first == logits(plain).tolist()
    assert torch.equal(logits(model), logits(peft.PeftModel.from_pretrained(plain, adapter)))


@pytest.mark.slow
def test_a_sharded_model_trains_and_then_takes_an_adapter(base, tmp_path):
    train(base, CONFIGS["copied head"](), tmp_path)
    for outcome in run_ranks(step_on_ranks, base, tmp_path, size=2, seconds=600):
        assert not outcome.error
