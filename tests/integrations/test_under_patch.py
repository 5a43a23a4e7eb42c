"""The frameworks' own from_pretrained inside lazyload.patch()."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from renaming import renamed
from safetensors.torch import load_file
from support import cli, flip_byte_of, refused

import lazyload

transformers = pytest.importorskip("transformers")
diffusers = pytest.importorskip("diffusers")

from tiny_models import assert_same_model, save_tiny, save_tiny_pipeline  # noqa: E402

AUTO, TOKENS = transformers.AutoModelForCausalLM, torch.arange(8)[None]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Large enough for `patch` to stream its file, if transformers were left to open it."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny("LlamaForCausalLM", folder, max_shard_size="1GB", vocab_size=16384)
    return folder


@pytest.fixture
def beside_the_config(llama, tmp_path):
    (tmp_path / "config.json").write_bytes((llama / "config.json").read_bytes())
    return tmp_path


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "lazyload")


def in_a_thread(function, *arguments, **options):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments, **options).result()


def test_transformers_streams_in_any_thread_until_the_outer_block_ends(llama, caplog):
    with lazyload.patch():
        with lazyload.patch():
            models = [AUTO.from_pretrained(llama, dtype=torch.float16)]
        models.append(in_a_thread(AUTO.from_pretrained, llama, dtype=torch.float16))
        models.append(lazyload.from_pretrained(AUTO, llama, dtype=torch.float16))
    expected = AUTO.from_pretrained(llama, dtype=torch.float16)
    assert caplog.text.count("Lazy tensors read") == 3
    for model in models:
        assert_same_model(model, expected)
        assert torch.equal(model(TOKENS).logits, expected(TOKENS).logits)


def test_a_diffusers_pipeline_streams_in_another_thread(tmp_path, caplog):
    cls, folder = diffusers.DiffusionPipeline, save_tiny_pipeline(tmp_path)
    with lazyload.patch():
        actual = in_a_thread(cls.from_pretrained, folder)
    expected = cls.from_pretrained(folder)
    assert caplog.text.count("Lazy tensors read") == 3
    for name in ("unet", "vae", "text_encoder"):
        assert_same_model(getattr(actual, name), getattr(expected, name))


def test_other_callers_of_the_private_functions_get_what_they_asked_for(tmp_path):
    from diffusers.models import modeling_utils

    torch.save({"image_proj": {"weight": torch.ones(2)}}, tmp_path / "adapter.bin")
    with lazyload.patch():
        nested = modeling_utils.load_state_dict(str(tmp_path / "adapter.bin"))
    assert nested["image_proj"]["weight"].tolist() == [1, 1]


def test_the_options_apply_and_a_call_by_name_has_its_own(llama, beside_the_config):
    folder, state = beside_the_config, load_file(llama / "model.safetensors")
    torch.save(state, folder / "pytorch_model.bin")
    flip_byte_of(folder / "pytorch_model.bin", state["model.norm.weight"])
    with lazyload.patch(), refused("fails its CRC"):
        AUTO.from_pretrained(folder)
    with lazyload.patch(verify=False):
        AUTO.from_pretrained(folder)
        with refused("fails its CRC"):
            lazyload.from_pretrained(AUTO, folder)


def assert_left_to_transformers(caplog, reason, folder, **options):
    with lazyload.patch():
        model = AUTO.from_pretrained(folder, **options)
        logits = model(TOKENS).logits
    assert reason in caplog.text
    expected = AUTO.from_pretrained(folder, **options)(TOKENS).logits
    assert logits.view(torch.uint8).equal(expected.view(torch.uint8))
    assert {type(parameter) for parameter in model.parameters()} == {torch.nn.Parameter}


def test_another_version_is_a_warning(llama, caplog, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "6.0.0")
    assert_left_to_transformers(caplog, "and this is 6.0.0", llama)
    assert "Lazy tensors read" not in caplog.text
    with lazyload.patch(), refused("and this is 6.0.0"):
        lazyload.from_pretrained(AUTO, llama)


def test_a_moved_private_api_is_a_warning(llama, caplog):
    with renamed("transformers.modeling_utils", "load_state_dict(map_location)"):
        assert_left_to_transformers(caplog, "needs map_location in", llama)
    assert "Lazy tensors read" not in caplog.text


def test_offloading_to_disk(llama, caplog, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path}
    assert_left_to_transformers(caplog, "offloading to disk", llama, **options)


@pytest.mark.parametrize("device_map", [None, {"model": "cpu", "lm_head": "cpu"}])
def test_a_model_that_fits_the_host_only_when_mapped(llama, caplog, monkeypatch, device_map):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(1 << 30))
    assert_left_to_transformers(caplog, "larger than the host", llama, device_map=device_map)
    assert "Lazy tensors read" not in caplog.text


def test_quantized_weights_beside_a_plain_config(llama, beside_the_config, caplog):
    state, name = load_file(llama / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    state.update({name: state[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.ones(1)})
    torch.save(state, beside_the_config / "pytorch_model.bin")
    with lazyload.patch():
        model = AUTO.from_pretrained(beside_the_config)
    assert "holds quantized weights" in caplog.text
    assert_same_model(model, AUTO.from_pretrained(beside_the_config))


def test_a_file_that_cannot_be_parsed_gets_the_frameworks_own_error(beside_the_config):
    (beside_the_config / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(Exception, match="header") as expected:
        AUTO.from_pretrained(beside_the_config)
    with lazyload.patch(), pytest.raises(expected.type):
        AUTO.from_pretrained(beside_the_config)


def test_the_closing_line_of_run_counts_both_kinds_of_load(llama, tmp_path):
    script = f"""
import sys, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
load({str(llama)!r})
load({str(llama)!r}, device_map={{"model": "cpu", "lm_head": "disk"}})
sys.modules["transformers"].__version__ = "6.0.0"
load({str(llama)!r})"""
    (tmp_path / "script.py").write_text(script)
    mib = (llama / "model.safetensors").stat().st_size / (1 << 20)
    line = cli("run", tmp_path / "script.py").stderr.splitlines()[-1]
    assert line == f"lazyload: {mib:.1f} MiB streamed, {2 * mib:.1f} MiB not streamed"
