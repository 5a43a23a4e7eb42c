"""A framework's model becomes the folder that its own save_pretrained writes."""

import json

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import load_file
from support import assert_same, load, refused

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


def test_adapters_inside_compiled_and_checkpointed_layers(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = with_adapters()
    model.save_pretrained(tmp_path / "theirs")
    base = model.get_base_model()
    base.model.layers[0] = checkpoint_wrapper(base.model.layers[0])
    base.model = torch.compile(base.model, backend="eager")
    lazyload.save(model, tmp_path / "ours")
    assert_same_folder(without_sets(tmp_path / "ours"), without_sets(tmp_path / "theirs"))


def test_an_adapter_joins_its_converted_base_and_keeps_the_model_card(tmp_path):
    source, folder = tmp_path / "source", tmp_path / "folder"
    tiny_llama().save_pretrained(source)
    lazyload.convert(source, folder, world_size=2)
    (folder / "README.md").write_text("Trained on my own data.")
    lazyload.save(with_adapters(), folder, force=True)
    assert_same(load(folder, 1), load(source, 1, world_size=2))
    assert (folder / "README.md").read_text() == "Trained on my own data."


def test_the_default_device_does_not_matter(tmp_path):
    model = tiny_llama()
    with torch.device("meta"):
        lazyload.save(model, tmp_path)
    assert_same(load(tmp_path), model.state_dict())


def test_a_compressed_model_is_saved_and_left_as_it_was(tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny_llama().save_pretrained(tmp_path / "floats")
    lazyload.convert(tmp_path / "floats", tmp_path / "fp8", quantize="fp8")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8")
    for step in ("compressed", "after a forward pass"):
        model.save_pretrained(tmp_path / "theirs")
        lazyload.save(model, tmp_path / step)
        assert_same_folder(tmp_path / step, tmp_path / "theirs")
        assert model(torch.arange(4)[None]).logits.isfinite().all()


def test_peft_and_diffusers_models(tmp_path):
    outcomes = run_ranks(save_others, tmp_path, size=2)
    assert [outcome.error for outcome in outcomes] == [""] * 2
    lazyload.save(with_prompt(), tmp_path / "with_prompt")
    for make in [*MAKERS, with_prompt]:
        theirs = tmp_path / "theirs" / make.__name__
        make().save_pretrained(theirs)
        assert_same_folder(without_sets(tmp_path / make.__name__), without_sets(theirs))


@pytest.mark.quantizers
@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_a_quantizers_model(tmp_path, library):
    pytest.importorskip(library)
    if library == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        config = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    else:
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    tiny_llama().bfloat16().save_pretrained(tmp_path / "floats")
    opened = transformers.AutoModelForCausalLM.from_pretrained
    model, tokens = opened(tmp_path / "floats", quantization_config=config), torch.arange(4)[None]
    lazyload.save(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    if library == "torchao":
        assert torch.equal(opened(tmp_path / "ours")(tokens).logits, model(tokens).logits)
        model.model = torch.compile(model.model, backend="eager")
        with refused("a wrapper's names"):
            lazyload.save(model, tmp_path / "compiled")
