"""lazyload.from_pretrained on a bucket, and on an imitation of the hub."""

import json
import logging
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import python

import lazyload

transformers = pytest.importorskip("transformers")

from huggingface_hub import constants  # noqa: E402
from tiny_models import IS_VERSION_4, assert_same_model, quantize_to_fp8, save_tiny  # noqa: E402

AUTO, COMMIT = transformers.AutoModelForCausalLM, "a" * 40
TOKENS = torch.arange(8)[None]


@pytest.fixture
def repository(server, tmp_path, monkeypatch):
    """The folder that the hub serves as org/name."""
    folder = tmp_path / COMMIT

    def answer(request):
        if request.name.startswith("api/models/org/name"):
            files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*.*")]
            body = {"id": "org/name", "sha": COMMIT, "siblings": files}
            return request.reply(200, json.dumps(body).encode())
        request.name = re.sub("^org/name/resolve/", "", request.name)
        request.serve(X_Repo_Commit=COMMIT)

    server.answer = answer
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return folder


@pytest.fixture(params=["s3", "hf", "name"])
def serve(request, repository):
    """Call it once `repository` is written. It gives the path that `from_pretrained` takes."""
    if request.param == "s3":
        publish = request.getfixturevalue("publish")
        return lambda: publish(repository)
    return lambda: "hf://org/name" if request.param == "hf" else "org/name"


def cached_weights(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.safetensors"))


@pytest.mark.parametrize("max_shard_size", ["200KB", "1GB"])
def test_a_model_too_large_for_the_host_is_offloaded_from_its_downloaded_files(
    repository, serve, tmp_path, max_shard_size
):
    save_tiny("LlamaForCausalLM", repository, max_shard_size=max_shard_size)
    path, options = serve(), {"device_map": "auto", "max_memory": {"cpu": 250_000}}
    model = lazyload.from_pretrained(AUTO, path, **options)
    expected = AUTO.from_pretrained(repository, **options)
    assert model.hf_device_map == expected.hf_device_map
    assert "disk" in model.hf_device_map.values()
    assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)
    assert bool(cached_weights(tmp_path)) != path.startswith("s3://")


@pytest.mark.parametrize("languages", [2, 12])
def test_a_model_that_opens_a_second_file(repository, serve, tmp_path, caplog, languages):
    caplog.set_level(logging.INFO, "lazyload")
    cls = save_tiny("Wav2Vec2ForCTC", repository, adapter_attn_dim=8, do_stable_layer_norm=True)
    shapes = {n: p.shape for n, p in cls.from_pretrained(repository)._get_adapters().items()}
    for language in range(languages):
        adapter = {name: torch.randn(shape) for name, shape in shapes.items()}
        save_file(adapter, repository / f"adapter.l{language}.safetensors")
    model = lazyload.from_pretrained(cls, serve(), target_lang="l1")
    assert "Lazy tensors read" in caplog.text
    assert_same_model(model, cls.from_pretrained(repository, target_lang="l1"))
    assert not [name for name in cached_weights(tmp_path) if name.startswith("model")]


def test_a_models_own_code_finds_a_small_file_beside_the_weights(repository, serve):
    class WithHead(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path, **options):
            model = super().from_pretrained(path, **options)
            if Path(path, "head.pt").exists():
                model.lm_head.load_state_dict(torch.load(Path(path, "head.pt")))
            return model

    save_tiny("LlamaForCausalLM", repository)
    torch.save({"weight": torch.randn(256, 64)}, repository / "head.pt")
    model = lazyload.from_pretrained(WithHead, serve())
    assert_same_model(model, WithHead.from_pretrained(repository))


def test_a_small_cached_file_does_not_pass_for_downloaded_weights(repository, tmp_path):
    save_tiny("LlamaForCausalLM", repository)
    torch.save({}, repository / "training_args.bin")
    expected = AUTO.from_pretrained(repository)
    assert_same_model(lazyload.from_pretrained(AUTO, "org/name"), expected)
    (tmp_path / "cache/models--org--name/refs").mkdir(exist_ok=True)  # as a tokenizer's load would
    (tmp_path / "cache/models--org--name/refs/main").write_text(COMMIT)
    assert_same_model(lazyload.from_pretrained(AUTO, "org/name"), expected)
    assert not cached_weights(tmp_path)


@pytest.mark.skipif(IS_VERSION_4, reason="this transformers needs a GPU for FP8")
def test_a_quantized_model_is_not_stored(repository, serve, tmp_path, caplog):
    save_tiny("LlamaForCausalLM", repository, torch.bfloat16, "1GB")
    expected = AUTO.from_pretrained(quantize_to_fp8(repository))
    assert_same_model(lazyload.from_pretrained(AUTO, serve()), expected)
    assert not cached_weights(tmp_path)
    assert "can't stream" not in caplog.text


@pytest.mark.parametrize("path", ["hf://org/name", "hf://org/name@main/", "org/name"])
def test_a_saved_adapter_names_its_base_as_peft_expects(repository, tmp_path, monkeypatch, path):
    peft = pytest.importorskip("peft")
    save_tiny("LlamaForCausalLM", repository)
    model = lazyload.from_pretrained(AUTO, path)
    assert (model.name_or_path, model.config.name_or_path) == ("org/name", "org/name")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    assert (
        peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == "org/name"
    )


def test_the_snapshot_keeps_no_stubs_and_goes_with_its_process(repository, publish, tmp_path):
    save_tiny("LlamaForCausalLM", repository)
    (tmp_path / "temporary").mkdir()
    script = f"""
import glob, os, sys, lazyload, transformers
lazyload.from_pretrained(transformers.AutoModel, {publish(repository)!r})
if not os.fork():
    sys.exit()
os.wait()
print(*sorted(map(os.path.basename, glob.glob(os.environ["TMPDIR"] + "/lazyload-*/*"))))"""
    names = python("-c", script, TMPDIR=tmp_path / "temporary").stdout.split()
    assert names == ["config.json", "generation_config.json", "model.safetensors.index.json"]
    assert not list((tmp_path / "temporary").glob("lazyload-*"))
