"""Quantized models, streamed, against transformers' own loader and the real quantizers."""

import importlib.util
import logging

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same

import lazyload

transformers = pytest.importorskip("transformers")

from tiny_models import IS_VERSION_4, assert_same_model, quantize_to_fp8, save_tiny  # noqa: E402

pytestmark = pytest.mark.skipif(IS_VERSION_4, reason="this transformers streams no quantizer")
AUTO, TOKENS = transformers.AutoModelForCausalLM, torch.arange(8)[None]
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
MODELS = {
    "LlamaForCausalLM": {**WIDE, "tie_word_embeddings": True},
    "MixtralForCausalLM": WIDE,
    "GPT2LMHeadModel": {},
}
BITSANDBYTES = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "fp4 as floats": {"load_in_4bit": True, "bnb_4bit_quant_storage": "bfloat16"},
    "int8": {"load_in_8bit": True},
}


@pytest.fixture
def libraries():
    if not all(map(importlib.util.find_spec, ("bitsandbytes", "torchao"))):
        pytest.skip("bitsandbytes or torchao is not installed; run `make test-quantizers`")


def save_model(folder, name="LlamaForCausalLM"):
    save_tiny(name, folder, torch.bfloat16, "1GB", **MODELS[name])
    return folder


def plain_tensors(name, tensor):
    """torchao's tensors hold others."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {name: tensor.data}
    parts = (
        plain_tensors(f"{name}.{n}", getattr(tensor, n)) for n in tensor.__tensor_flatten__()[0]
    )
    return {key: value for part in parts for key, value in part.items()}


def state_of(model):
    parts = (plain_tensors(*item) for item in model.state_dict().items())
    return {key: value for part in parts for key, value in part.items()}


@pytest.fixture(params=["from_pretrained", "patch"])
def compare(request, caplog):
    caplog.set_level(logging.INFO, "lazyload")

    def check(folder, make_options=dict, runs=True):
        expected, report = AUTO.from_pretrained(folder, output_loading_info=True, **make_options())
        options = {"output_loading_info": True, **make_options()}
        caplog.clear()
        if request.param == "patch":
            with lazyload.patch():
                actual, our_report = AUTO.from_pretrained(folder, **options)
        else:
            actual, our_report = lazyload.from_pretrained(AUTO, folder, **options)
        assert "Lazy tensors read" in caplog.text
        assert "can't stream" not in caplog.text
        assert our_report == report
        assert not any(report.values())
        assert_same(state_of(actual), state_of(expected))
        for ours, theirs in zip(actual.parameters(), expected.parameters()):
            assert (type(ours), ours.requires_grad) == (type(theirs), theirs.requires_grad)
        if runs:
            assert torch.equal(actual(TOKENS).logits, expected(TOKENS).logits)
        return expected

    return check


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.parametrize("stays", [False, True], ids=["dequantized", "as on a GPU"])
def test_an_fp8_folder(tmp_path, compare, monkeypatch, name, stays):
    if stays:  # without a GPU, this check makes transformers dequantize
        quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
        monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    model = compare(quantize_to_fp8(save_model(tmp_path, name)), runs=not stays)
    assert (torch.float8_e4m3fn in {p.dtype for p in model.parameters()}) == stays


@pytest.mark.parametrize("scheme", ["W4A16", "W8A16", "FP8_DYNAMIC", "FP8_BLOCK", "W4A16_ASYM"])
def test_a_compressed_tensors_folder(tmp_path, compare, scheme):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = AUTO.from_pretrained(save_model(tmp_path / "floats"))
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.005, 0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "packed")
    compressor.update_config(tmp_path / "packed")
    compare(tmp_path / "packed")


@pytest.mark.quantizers
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", BITSANDBYTES)
def test_bitsandbytes_on_the_way_and_from_a_folder(tmp_path, libraries, compare, name, kind):
    def options():
        return {"quantization_config": transformers.BitsAndBytesConfig(**BITSANDBYTES[kind])}

    save_model(tmp_path / "floats", name)
    compare(tmp_path / "floats", options, runs=False).save_pretrained(tmp_path / "packed")
    compare(tmp_path / "floats", options)
    compare(tmp_path / "packed")


@pytest.mark.quantizers
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
@pytest.mark.parametrize("kind", ["Int8WeightOnly", "Float8WeightOnly", "IntxWeightOnly"])
def test_torchao_on_the_way_and_from_a_folder(tmp_path, libraries, compare, name, kind):
    from torchao import quantization

    def options():
        config = getattr(quantization, f"{kind}Config")()
        return {"quantization_config": transformers.TorchAoConfig(config)}

    compare(save_model(tmp_path / "floats", name), options).save_pretrained(tmp_path / "packed")
    compare(tmp_path / "packed")


def test_another_quantizer_falls_back_on_the_real_files(tmp_path, publish, caplog):
    from transformers.quantizers import (
        HfQuantizer,
        register_quantization_config,
        register_quantizer,
    )
    from transformers.utils.quantization_config import QuantizationConfigMixin

    @register_quantization_config("unheard_of")
    class Config(QuantizationConfigMixin):
        def __init__(self, **_):
            self.quant_method = "unheard_of"

    @register_quantizer("unheard_of")
    class Quantizer(HfQuantizer):
        is_trainable, is_serializable = False, None

        def _process_model_before_weight_loading(self, model, checkpoint_files, **_):
            assert load_file(checkpoint_files[0])

    folder = save_model(tmp_path / "model")
    model = lazyload.from_pretrained(AUTO, publish(folder), quantization_config=Config())
    assert_same_model(model, AUTO.from_pretrained(folder))
    assert "can't stream with the quantizer Quantizer" in caplog.text
