"""A framework's model becomes the folder that its own save_pretrained writes."""

import json

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import load_file
from support import assert_same, load

import lazyload

transformers = pytest.importorskip("transformers")

from test_from_pretrained import OTHERS, QUICK  # noqa: E402
from tiny_models import assert_same_model, save_tiny, shrunk  # noqa: E402

TEN = {
    **QUICK,
    "Qwen3MoeForCausalLM": {},
    "GPTNeoXForCausalLM": {},
    "Qwen2ForCausalLM": {"tie_word_embeddings": True, "vocab_size": 131},
}


def assert_same_folder(actual, expected):
    def names(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}

    assert names(actual) == names(expected)
    for name in names(expected):
        if name.endswith(".safetensors"):
            assert_same(load_file(actual / name), load_file(expected / name))
        elif name.endswith(".json"):
            assert json.loads((actual / name).read_text()) == json.loads(
                (expected / name).read_text()
            )


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    scalars = {parameter for parameter in model.parameters() if not parameter.dim()}
    for parameter in model.parameters():
        parameter.data = parameter.data.contiguous()
    return fully_shard(model, mesh=mesh, ignored_params=scalars)


def save_sharded(rank, root, names):
    for name in names:
        model = getattr(transformers, name).from_pretrained(root / name / "source")
        lazyload.save(sharded(model), root / name / "ours")


@pytest.mark.parametrize("models", [TEN, pytest.param(OTHERS, marks=pytest.mark.slow)])
def test_three_ranks_write_what_save_pretrained_does(tmp_path, models):
    for name, changes in models.items():
        save_tiny(name, tmp_path / name / "source", **changes)
    outcomes = run_ranks(save_sharded, tmp_path, list(models), size=3, seconds=600)
    assert [outcome.error for outcome in outcomes] == [""] * 3
    for name in models:
        cls, root = getattr(transformers, name), tmp_path / name
        cls.from_pretrained(root / "source").save_pretrained(root / "theirs")
        assert_same_folder(root / "ours", root / "theirs")
        opened, info = cls.from_pretrained(root / "ours", output_loading_info=True)
        assert not any(info.values()), name
        assert_same_model(opened, cls.from_pretrained(root / "theirs"))


def tiny_llama(**changes):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(shrunk(transformers.LlamaConfig, **changes))


def test_a_cast_and_sharded_folder_opens_and_splits_among_ranks(tmp_path):
    model = tiny_llama()
    wrapped = torch.compile(model, backend="eager")
    paths = lazyload.save(wrapped, tmp_path / "ours", dtype=torch.bfloat16, max_shard_size="50KB")
    assert len(paths) > 2
    assert model.config.architectures is None  # the model is left as it was
    opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours", dtype="auto")
    assert_same(opened.state_dict(), model.bfloat16().state_dict())
    model.save_pretrained(tmp_path / "theirs")
    assert_same(*(load(tmp_path / name, 1, world_size=2) for name in ("ours", "theirs")))


def test_a_cast_spares_what_the_model_keeps_in_float32(tmp_path):
    cls = save_tiny("T5ForConditionalGeneration", tmp_path / "source")
    lazyload.save(cls.from_pretrained(tmp_path / "source"), tmp_path / "ours", dtype="float16")
    expected = cls.from_pretrained(tmp_path / "source", dtype=torch.float16).state_dict()
    saved = load_file(tmp_path / "ours" / "model.safetensors")
    assert_same(saved, {name: expected[name] for name in saved})
    assert {tensor.dtype for tensor in saved.values()} == {torch.float16, torch.float32}


def with_adapters():
    import peft

    settings = {"init_lora_weights": False, "target_modules": ["q_proj", "embed_tokens"]}
    model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(modules_to_save=["norm"], **settings))
    model.add_adapter("second", peft.LoraConfig(r=2, use_dora=True, target_modules=["o_proj"]))
    return model


def with_loaded_adapter():
    import peft

    model = tiny_llama()
    model.add_adapter(peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj"]))
    return model


def with_prompt():
    import peft

    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    return peft.get_peft_model(tiny_llama(), settings)


def diffusion_model():
    import diffusers

    torch.manual_seed(0)
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4)


MAKERS = [with_adapters, with_loaded_adapter, diffusion_model]


def save_others(rank, root):
    for make in MAKERS:
        lazyload.save(sharded(make()), root / make.__name__)


def without_sets(folder):
    """peft writes a set as a list, in any order."""
    for path in folder.rglob("adapter_config.json"):
        config = json.loads(path.read_text())
        path.write_text(
            json.dumps({**config, "target_modules": sorted(config.get("target_modules", ()))})
        )
    return folder


def test_peft_and_diffusers_models(tmp_path):
    outcomes = run_ranks(save_others, tmp_path, size=2)
    assert [outcome.error for outcome in outcomes] == [""] * 2
    lazyload.save(with_prompt(), tmp_path / "with_prompt")
    for make in [*MAKERS, with_prompt]:
        theirs = tmp_path / "theirs" / make.__name__
        make().save_pretrained(theirs)
        assert_same_folder(without_sets(tmp_path / make.__name__), without_sets(theirs))
