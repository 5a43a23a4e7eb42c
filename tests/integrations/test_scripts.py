"""Scripts that know nothing of lazyload, with and without `lazyload run`."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import python, raw_bytes

pytestmark = pytest.mark.scripts
if not importlib.util.find_spec("sentence_transformers"):
    pytest.skip("the libraries are not installed; run `make test-scripts`", allow_module_level=True)

from huggingface_hub import hf_hub_download  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from tiny_models import save_tiny  # noqa: E402

SCRIPTS = Path(__file__).parent / "scripts"
GPT2 = "distilbert/distilgpt2"
UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def exactly(value):
    """With each tensor as its type, dtype, shape and bytes."""
    if isinstance(value, torch.Tensor):
        return type(value), value.dtype, value.shape, hash(raw_bytes(value))
    if isinstance(value, dict):
        return [(key, exactly(item)) for key, item in value.items()]
    return list(map(exactly, value)) if isinstance(value, (list, tuple)) else value


def published(name):
    return Path(hf_hub_download(name, "model.safetensors"))


@pytest.fixture
def results_of(tmp_path):
    """With `streaming`, it runs under lazyload, which must stream those files and nothing less."""

    def run(script, *arguments, streaming=()):
        nbytes, output = sum(file.stat().st_size for file in streaming), tmp_path / "results.pt"
        prefix = ["-m", "lazyload", "run"] if streaming else []
        stderr = python(*prefix, SCRIPTS / script, *arguments, output, cwd=tmp_path).stderr
        if streaming:
            line = stderr.splitlines()[-1]
            amounts = re.findall(rf"([\d.]+) ({'|'.join(UNITS)})", line)
            streamed, not_streamed = (float(number) * UNITS[unit] for number, unit in amounts)
            assert streamed == pytest.approx(nbytes, rel=0.01), line
            assert not_streamed < nbytes / 100, line
        results = torch.load(output)
        output.unlink()
        return exactly(results)

    return run


@pytest.fixture
def compare(results_of):
    def check(script, *arguments, streaming):
        assert results_of(script, *arguments, streaming=streaming) == results_of(script, *arguments)

    return check


def test_a_pipeline(compare):
    compare("with_pipeline.py", GPT2, streaming=[published(GPT2)])


def test_sentence_transformers(compare):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    compare("with_sentence_transformers.py", name, streaming=[published(name)])


def test_an_auto_peft_model(compare, tmp_path):
    import peft
    import transformers

    config = peft.LoraConfig("CAUSAL_LM", r=128, fan_in_fan_out=True, init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    files = [published(GPT2), tmp_path / "adapter/adapter_model.safetensors"]
    compare("with_peft.py", tmp_path / "adapter", streaming=files)


def test_timm(compare, tmp_path):
    name, local = "timm/resnet18.a1_in1k", tmp_path / "last.pth.tar"
    torch.save({"epoch": 3, "state_dict": load_file(published(name))}, local)
    compare("with_timm.py", f"hf-hub:{name}", local, streaming=[published(name), local])


def test_whisper_on_a_local_file(compare, tmp_path):
    from whisper.model import ModelDimensions, Whisper

    dims, file = ModelDimensions(80, 1500, 128, 2, 2, 51865, 448, 128, 2, 2), tmp_path / "tiny.pt"
    shapes = {name: tensor.shape for name, tensor in Whisper(dims).state_dict().items()}
    state = {name: (torch.randn(shape) / 8).half() for name, shape in shapes.items()}
    torch.save({"dims": vars(dims), "model_state_dict": state}, file)
    compare("with_whisper.py", file, streaming=[file])


def test_a_resume_in_transformers_trainer(results_of, tmp_path):
    base, saved = tmp_path / "base", tmp_path / "first/checkpoint-2"
    save_tiny("LlamaForCausalLM", base, max_shard_size="1GB", vocab_size=16384)
    uninterrupted = results_of("with_trainer.py", base, "first", "")
    files = [base / "model.safetensors", saved / "model.safetensors", saved / "optimizer.pt"]
    actual = results_of("with_trainer.py", base, "second", saved, streaming=files)
    assert actual == results_of("with_trainer.py", base, "third", saved) == uninterrupted


def test_a_resume_in_lightning(results_of, tmp_path):
    ours, theirs = tmp_path / "ours.ckpt", tmp_path / "theirs.ckpt"
    first = results_of("with_lightning.py", theirs, 1)
    shutil.copy(theirs, ours)
    actual = results_of("with_lightning.py", ours, 3, streaming=[ours, ours])
    assert actual == results_of("with_lightning.py", theirs, 3) != first
    assert exactly(torch.load(ours)) == exactly(torch.load(theirs))
