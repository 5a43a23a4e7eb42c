"""Nothing is passed over in silence."""

import numpy
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, load, random, save

import lazyload


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_numpy_arrays_among_the_weights_are_loaded(tmp_path, caplog, protocol):
    values = numpy.arange(24).reshape(2, 3, 4)
    arrays = {
        "plain": values.astype("f4"),
        "fortran": numpy.asfortranarray(values.astype("f2")),
        "big-endian": values.astype(">i4"),
        "mask": values > 5,
        "complex": values.astype("c8"),
        "scalar": numpy.array(2.5),
        "empty": numpy.zeros((0, 3), "u1"),
    }
    payload = {"model": {"w": torch.ones(2), **arrays}, "rng": numpy.random.get_state()}
    path = save(payload, tmp_path / "a.pt", pickle_protocol=protocol)
    native = {name: array.astype(array.dtype.newbyteorder("=")) for name, array in arrays.items()}
    expected = {"w": torch.ones(2), **{name: torch.tensor(a) for name, a in native.items()}}
    assert_same(load(path), expected)
    assert_same(load(lazyload.convert(path, tmp_path / "out", format="pt")[0]), expected)
    assert not caplog.text


def test_an_array_that_torch_cannot_hold_is_named(tmp_path, caplog):
    load(save({"w": torch.ones(2), "labels": numpy.array(["a", "b"])}, tmp_path / "a.pt"))
    assert "labels (a numpy array" in caplog.text


def test_linear_layers_that_stay_floats_are_named(tmp_path, caplog):
    names = ["embed_tokens.weight", "lm_head.weight", "a.q_proj.weight", "a.mlp.fc1.weight"]
    weights = {name: random(4, 4) for name in names}
    load(save({**weights, "a.experts.up": random(2, 4, 4)}, tmp_path / "a.pt"), quantize="int8")
    assert caplog.messages[0].endswith("they stay floats: a.mlp.fc1.weight, a.experts.up")
    assert len(caplog.messages) == 1


def test_an_adapter_beside_the_weights_is_named(tmp_path, caplog):
    for stem in ("model", "adapter_model"):
        save_file({stem: random(2)}, tmp_path / f"{stem}.safetensors")
    load(tmp_path / "adapter_model.safetensors")
    assert not caplog.text
    assert list(load(tmp_path)) == ["model"]
    assert caplog.text.count("adapter_model.safetensors lies beside these weights") == 1


@pytest.mark.parametrize("key", ["upscaler", "resampler", "optimal", "random_projection", "ema"])
def test_weights_that_sound_like_training_state_get_a_warning(tmp_path, caplog, key):
    routine = ["optimizer_states", "cuda_rng_state", "opt_param_scheduler", "loss_scaler", "loops"]
    payload = {name: {"w": random(2)} for name in ("model", *routine)}
    load(save(payload, tmp_path / "a.pt"))
    assert not caplog.text
    load(save({**payload, key: {"w": random(2)}}, tmp_path / "b.pt"))
    assert f"{key} (1)" in caplog.text
