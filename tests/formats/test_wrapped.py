"""Weights inside TorchScript's objects, and inside tensor subclasses."""

import sys
import types

import pytest
import torch
from support import assert_same, load, random, refused, save


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Sequential(torch.nn.Linear(2, 3, False), torch.nn.BatchNorm1d(3))
        self.head, self.gain = torch.nn.Linear(3, 2), torch.nn.Parameter(torch.ones(2))
        self.mask, self.sizes = torch.ones(2), [1, 2]

    def forward(self, x):
        return self.head(self.model(x)) * self.gain * self.mask * self.sizes[0]


@pytest.mark.parametrize("way", ["script", "trace"])
def test_torchscript_gives_its_state_dict(tmp_path, way):
    model, path = Scripted().eval(), str(tmp_path / "a.pt")
    program = (
        torch.jit.script(model) if way == "script" else torch.jit.trace(model, torch.ones(4, 2))
    )
    program.save(path)
    expected = torch.jit.load(path).state_dict()
    assert_same(load(path), expected)
    assert list(load(path)) == list(expected)


def test_a_frozen_program_has_no_state_dict(tmp_path):
    torch.jit.freeze(torch.jit.script(Scripted().eval())).save(str(tmp_path / "a.pt"))
    with refused("holds no tensors"):
        load(tmp_path / "a.pt")


def test_packed_layers_are_not_left_out_in_silence(tmp_path):
    model = torch.quantization.quantize_dynamic(Scripted().eval(), {"head"})
    torch.jit.trace(model, torch.ones(4, 2)).save(str(tmp_path / "a.pt"))
    with refused("'head._packed_params", "packed by TorchScript"):
        load(tmp_path / "a.pt")


def wrapped(monkeypatch, module, name, field, tensor):
    cls = type(
        name,
        (torch.Tensor,),
        {"__module__": module, "__torch_dispatch__": classmethod(lambda *_: NotImplemented)},
    )
    for each in (module.partition(".")[0], module):
        monkeypatch.setitem(sys.modules, each, types.SimpleNamespace(**{name: cls}))
    wrapper = torch.Tensor._make_wrapper_subclass(cls, tensor.shape, dtype=tensor.dtype)
    wrapper.__dict__.update({field: tensor, "_precomputed_scale": torch.tensor(2.0)})
    return wrapper


@pytest.mark.skipif(torch.__version__ < "2", reason="this torch can't save such a subclass")
def test_only_known_wrappers_stand_for_their_tensor(tmp_path, monkeypatch):
    weight, path = random(2, 3), tmp_path / "a.pt"
    for module, name, field in [
        ("torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor", "_tensor"),
        ("torchao.prototype.moe_training.tensor", "MXFP8TrainingWeightWrapperTensor", "_data"),
    ]:
        save({"w": wrapped(monkeypatch, module, name, field, weight)}, path)
        assert_same(load(path), {"w": weight})
    save({"w": wrapped(monkeypatch, "other.kinds", "ScaledTensor", "_tensor", weight)}, path)
    with refused("'w' is a kind of tensor"):
        load(path)
