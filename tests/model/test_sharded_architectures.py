"""A meta build, fully_shard on three ranks and load_into, against from_pretrained."""

import inspect
import traceback

import pytest
import torch
from ranks import run_ranks
from support import published_model

import lazyload

transformers = pytest.importorskip("transformers")

from tiny_models import OTHERS, PUBLISHED, QUICK, save_tiny, shrunk  # noqa: E402

ARCHITECTURES = {**QUICK, **OTHERS}
DEFAULT = ("MixtralForCausalLM", "LlavaForConditionalGeneration", "GPTNeoXForCausalLM")
MORE_PUBLISHED = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
LACKING = {"facebook/wav2vec2-base-960h": ["wav2vec2.masked_spec_embed"]}  # only training uses it


def outputs(model):
    config, main = model.config, model.main_input_name
    ids, random = torch.arange(3, 11)[None], torch.Generator().manual_seed(0)
    takes = inspect.signature(model.forward).parameters
    inputs = {key: ids for key in ("input_ids", "decoder_input_ids") if key in takes}
    if config.model_type == "jamba":  # its two layers have no attention, which a cache needs
        inputs["use_cache"] = False
    if main == "pixel_values" or config.model_type == "clip":
        inputs["pixel_values"] = torch.randn(1, 3, 224, 224, generator=random)
    elif main == "input_values":
        inputs[main] = torch.randn(1, 2000, generator=random)
    elif main == "input_features":
        inputs[main] = torch.randn(1, 80, 3000, generator=random)
    with torch.no_grad():
        return model.eval()(**inputs)[0]


def sharded(cls, config):
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        model = cls._from_config(config, dtype=torch.float32)
    scalars = {p for p in model.parameters() if not p.dim()}  # FSDP2 can't shard them
    for layer in list(model.modules())[:0:-1]:
        if type(layer).__name__ in (model._no_split_modules or ()) and "Layer" in str(type(layer)):
            fully_shard(layer)
    return fully_shard(model, ignored_params=scalars)


def tensors_of(model):
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    return {name: getattr(t, "full_tensor", t.detach)() for name, t in named}


def compare(cls, folder, lacking):
    expected = cls.from_pretrained(folder, dtype=torch.float32)
    model = sharded(type(expected), transformers.AutoConfig.from_pretrained(folder))
    assert lazyload.load_into(model, folder, strict=not lacking) == (lacking, [])
    for parameter in expected.parameters():  # sums depend on strides and alignment, as in a file
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    own, theirs = tensors_of(model), tensors_of(expected)
    assert own.keys() == theirs.keys()
    assert [name for name in own if not torch.equal(own[name], theirs[name])] == lacking
    assert torch.equal(outputs(model), outputs(expected))


def compare_all(rank, cases):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    failures = {}
    for name, (class_name, folder) in cases.items():
        try:
            compare(getattr(transformers, class_name), folder, LACKING.get(name, []))
        except Exception:
            failures[name] = traceback.format_exc(-2)[-900:]
    return failures


def check(cases):
    for outcome in run_ranks(compare_all, cases, size=3, seconds=1800):
        assert not outcome.error
        assert not outcome.value, "\n".join(f"{k}: {v}" for k, v in outcome.value.items())
        assert "meta device" not in outcome.log


@pytest.mark.parametrize(
    "names", [DEFAULT, pytest.param(ARCHITECTURES, marks=pytest.mark.slow)], ids=["three", "all"]
)
def test_tiny_architectures(tmp_path, names):
    for name in names:
        changes = dict(ARCHITECTURES[name])
        if name.startswith("Qwen2VL"):  # its sections must add up to half a head
            text = shrunk(transformers.Qwen2VLTextConfig).to_dict()
            rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
            changes["text_config"] = {**text, "rope_parameters": rope}
        save_tiny(name, tmp_path / name, **changes)
    check({name: (name, tmp_path / name) for name in names})


@pytest.mark.slow
def test_published_models():
    classes = {**PUBLISHED, **dict.fromkeys(MORE_PUBLISHED, "AutoModelForCausalLM")}
    check({name: (cls, published_model(name)) for name, cls in classes.items()})


def losses_of(model):
    optimizer, losses = torch.optim.SGD(model.eval().parameters(), 0.1), []
    for _ in range(4):
        loss = model(input_ids=torch.arange(3, 11)[None], labels=torch.arange(8)[None]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_t5(rank, folder):
    cls = transformers.T5ForConditionalGeneration
    model = sharded(cls, transformers.AutoConfig.from_pretrained(folder))
    lazyload.load_into(model, folder)
    first = losses_of(model)
    lazyload.load_into(model, folder)
    assert first == losses_of(model) == pytest.approx(losses_of(cls.from_pretrained(folder)), 1e-4)
    assert model.lm_head.weight is not model.shared.weight is model.encoder.embed_tokens.weight


@pytest.mark.slow
def test_a_tie_that_was_sharded_as_one_trains_apart_if_the_file_has_it_so(tmp_path):
    """As in Flan-T5, whose config transformers ties whatever it says."""
    config = transformers.T5Config(vocab_size=65, d_model=16, d_kv=4, d_ff=32, num_layers=1)
    config.decoder_start_token_id = 0
    saved = transformers.T5ForConditionalGeneration(config)
    saved.lm_head.weight = torch.nn.Parameter(torch.randn(65, 16))
    saved.save_pretrained(tmp_path)
    assert [each.error for each in run_ranks(train_t5, tmp_path, size=2, seconds=600)] == [""] * 2
