"""lazyload.from_pretrained against diffusers' own."""

import logging
from pathlib import Path

import pytest
import torch
from renaming import renamed
from safetensors.torch import load_file, save_file
from support import code_blocks, refused

import lazyload

diffusers = pytest.importorskip("diffusers")

from tiny_models import IS_VERSION_4, assert_same_model, save_tiny, save_tiny_pipeline  # noqa: E402

ON_DISK = {"encoder": "cpu", "quant_conv": "cpu", "post_quant_conv": "cpu", "decoder": "disk"}


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    return save_tiny_pipeline(tmp_path_factory.mktemp("pipeline"))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_pipeline_component_by_component(pipeline, dtype, caplog):
    caplog.set_level(logging.INFO, "lazyload")
    actual = lazyload.from_pretrained(diffusers.DiffusionPipeline, pipeline, torch_dtype=dtype)
    expected = diffusers.DiffusionPipeline.from_pretrained(pipeline, torch_dtype=dtype)
    assert caplog.text.count("Lazy tensors read") == 3
    assert (type(actual), actual.config) == (type(expected), expected.config)
    for name in ("unet", "vae", "text_encoder"):
        assert_same_model(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("saving", [{"max_shard_size": "100KB"}, {"safe_serialization": False}])
@pytest.mark.parametrize("loading", [{}, {"low_cpu_mem_usage": False}, {"device_map": "cpu"}])
def test_a_model_in_shards_or_a_bin_file(pipeline, tmp_path, saving, loading, caplog):
    caplog.set_level(logging.INFO, "lazyload")
    cls, options = diffusers.UNet2DConditionModel, {"variant": "fp16", **loading}
    cls.from_pretrained(pipeline / "unet").half().save_pretrained(
        tmp_path, variant="fp16", **saving
    )
    actual = lazyload.from_pretrained(diffusers.AutoModel, str(tmp_path), **options)
    assert "Lazy tensors read" in caplog.text
    assert_same_model(actual, cls.from_pretrained(tmp_path, **options))


def test_the_old_names_of_attention_blocks(pipeline, tmp_path):
    cls, name = diffusers.AutoencoderKL, "diffusion_pytorch_model.safetensors"
    state = load_file(pipeline / "vae" / name)
    save_file({key.replace("to_q", "query"): t for key, t in state.items()}, tmp_path / name)
    (tmp_path / "config.json").write_bytes((pipeline / "vae" / "config.json").read_bytes())
    assert_same_model(
        lazyload.from_pretrained(cls, tmp_path), cls.from_pretrained(pipeline / "vae")
    )


def test_offloading_to_disk_is_right_with_one_warning(pipeline, tmp_path, caplog):
    cls, latents = diffusers.AutoencoderKL, torch.randn(1, 4, 4, 4)
    options = {"subfolder": "vae", "device_map": ON_DISK, "offload_folder": tmp_path}
    actual = lazyload.from_pretrained(cls, pipeline, **options).decode(latents).sample
    assert torch.equal(actual, cls.from_pretrained(pipeline / "vae").decode(latents).sample)
    assert caplog.text.count("can't stream with offloading to disk") == 1


@pytest.mark.parametrize(
    "name",
    [
        "ModelMixin._load_pretrained_model",
        "ModelMixin._load_pretrained_model(hf_quantizer)",
        "ModelMixin._load_pretrained_model(device_map)",
        "ModelMixin._load_pretrained_model(offload_state_dict)",
        "ModelMixin._load_pretrained_model(tp_shard_specs)",
        "ModelMixin._fix_state_dict_keys_on_load",
        "load_state_dict",
        "load_state_dict(checkpoint_file)",
    ],
)
def test_a_renamed_private_api_is_an_error_that_names_it(pipeline, name):
    if "tp_shard_specs" in name and diffusers.__version__.startswith("0.36."):
        pytest.skip("this diffusers has no tensor parallelism; run `make test`")
    with renamed("diffusers.models.modeling_utils", name) as message, refused(message):
        lazyload.from_pretrained(diffusers.DiffusionPipeline, pipeline)


def test_the_path_as_a_keyword(pipeline):
    expected = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    for cls, keyword in (
        (diffusers.AutoencoderKL, "pretrained_model_name_or_path"),
        (diffusers.AutoModel, "pretrained_model_or_path"),
    ):
        model = lazyload.from_pretrained(cls, **{keyword: str(pipeline / "vae")})
        assert_same_model(model, expected)


def test_quantized_weights_beside_a_plain_config_are_refused(pipeline, tmp_path):
    name, weight = "diffusion_pytorch_model.safetensors", "decoder.conv_in.weight"
    state = load_file(pipeline / "vae" / name)
    state.update({weight: state[weight].to(torch.float8_e4m3fn), f"{weight}_scale": torch.ones(1)})
    save_file(state, tmp_path / name)
    (tmp_path / "config.json").write_bytes((pipeline / "vae" / "config.json").read_bytes())
    with refused("holds quantized weights", "conv_in.weight_scale"):
        lazyload.from_pretrained(diffusers.AutoencoderKL, tmp_path)


def test_the_manuals_example(pipeline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-pipeline").symlink_to(pipeline)
    cls, scope = save_tiny("LlamaForCausalLM", "my-model"), {}
    exec(code_blocks("docs/frameworks.md", "python")[0], scope)
    assert_same_model(scope["model"], cls.from_pretrained("my-model", dtype=torch.bfloat16))
    assert scope["pipeline"].unet.dtype is torch.bfloat16


def test_a_pipeline_in_a_bucket(pipeline, publish):
    url, cls = publish(pipeline), diffusers.DiffusionPipeline
    actual, expected = lazyload.from_pretrained(cls, url), cls.from_pretrained(pipeline)
    assert (actual.name_or_path, actual.unet.config._name_or_path) == (url, f"{url}/unet")
    for name in ("unet", "vae", "text_encoder"):
        assert_same_model(getattr(actual, name), getattr(expected, name))


@pytest.mark.skipif(IS_VERSION_4, reason="this transformers keeps no path to the vocabulary")
def test_a_remote_pipelines_tokenizer_keeps_its_files(pipeline, publish):
    url = publish(pipeline)
    tokenizer = lazyload.from_pretrained(diffusers.DiffusionPipeline, url).tokenizer
    assert tokenizer.name_or_path == f"{url}/tokenizer"
    assert Path(tokenizer.vocab_file).read_text() == (pipeline / "tokenizer/vocab.json").read_text()


def test_a_remote_model_is_offloaded_to_disk(pipeline, publish, tmp_path):
    cls, latents = diffusers.AutoencoderKL, torch.randn(1, 4, 4, 4)
    options = {"subfolder": "vae", "device_map": ON_DISK, "offload_folder": tmp_path}
    actual = lazyload.from_pretrained(cls, publish(pipeline), **options).decode(latents).sample
    assert torch.equal(actual, cls.from_pretrained(pipeline / "vae").decode(latents).sample)
