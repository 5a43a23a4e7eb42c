"""torchao's pickled weights, into a model that was quantized alike."""

import json

import pytest
import torch
from support import load, refused, save
from torch import nn

import lazyload

pytestmark = pytest.mark.quantizers
CONFIGS = [
    "Int8WeightOnlyConfig",
    "Int8DynamicActivationInt8WeightConfig",
    "Float8WeightOnlyConfig",
    "IntxWeightOnlyConfig",
]


def quantized(model, config):
    ao = pytest.importorskip("torchao.quantization", reason="run `make test-quantizers`")
    ao.quantize_(model, getattr(ao, config)())
    return model


def network(config, device="cpu"):
    with torch.device(device):
        return quantized(
            nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 32)), config
        )


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("config", CONFIGS)
def test_a_model_that_was_quantized_alike_gives_the_same_results(tmp_path, config, device):
    saved, inputs = network(config), torch.randn(3, 32)
    path = save({"model": saved.state_dict(), "step": 1}, tmp_path / "a.pt")
    for as_state in (False, True):
        model = network(config, device)
        weight = model[0].weight
        target = {"model": nn.DataParallel(model)} if as_state else model
        assert lazyload.load_into(target, path) == ([], [])
        assert model[0].weight is weight
        assert weight.device.type == "cpu"
        assert torch.equal(model(inputs), saved(inputs))


def test_a_transformers_folder_in_several_files(tmp_path):
    from tiny_models import save_tiny

    cls = save_tiny("LlamaForCausalLM", tmp_path / "plain")
    saved, folder = quantized(cls.from_pretrained(tmp_path / "plain"), CONFIGS[0]), tmp_path / "ao"
    saved.config.save_pretrained(folder)
    state = saved.state_dict()
    files = {name: f"pytorch_model-{n % 2 + 1:05}-of-00002.bin" for n, name in enumerate(state)}
    for file in set(files.values()):
        save({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    with torch.device("meta"):
        model = quantized(cls(saved.config), CONFIGS[0])
    lazyload.load_into(model, folder)
    assert torch.equal(model(torch.arange(8)[None]).logits, saved(torch.arange(8)[None]).logits)


def test_any_other_model_is_refused(tmp_path):
    path = save(network(CONFIGS[0]).state_dict(), tmp_path / "a.pt")
    with refused("unchanged", "0.weight: its act_quant_kwargs differ"):
        lazyload.load_into(network(CONFIGS[1]), path)
    with refused("Int8Tensor in the checkpoint, Float8Tensor in the model"):
        lazyload.load_into(network(CONFIGS[2]), path)
    half = network(CONFIGS[0])
    half[2] = nn.Linear(64, 32)
    with refused("2.weight: Int8Tensor in the checkpoint, Parameter in the model"):
        lazyload.load_into(half, path)
    for call in (lambda: load(path), lambda: lazyload.load_into(nn.Linear(2, 2), path)):
        with refused("'0.weight' is a tensor subclass, Int8Tensor", "quantized alike"):
            call()
