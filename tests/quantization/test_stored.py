"""Weights that other tools quantized keep their bits, and their scales follow them."""

import pytest
import torch
from support import assert_same, load, random, refused, save

import lazyload

WEIGHT = "layers.0.attention.dense.weight"


def bitsandbytes(dtype):
    """Every bit pattern can be a code, so some of these read as NaN or as huge numbers."""
    codes = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1)
    return {
        WEIGHT: codes,
        f"{WEIGHT}.absmax": torch.full((4,), 1e-9),
        f"{WEIGHT}.quant_map": torch.linspace(-1, 1, 16),
        f"{WEIGHT}.quant_state.bitsandbytes__nf4": torch.ones(9, dtype=torch.uint8),
    }


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float32])
def test_codes_under_a_float_dtype_are_never_cast(tmp_path, storage):
    packed, norm = bitsandbytes(storage), random(4, dtype=torch.float32)
    path = save({**packed, "norm.weight": norm}, tmp_path / "a.pt")
    lazyload.convert(path, tmp_path / "out", dtype="float16")
    for result in (load(path, dtype="float16"), load(tmp_path / "out")):
        assert_same(result, {**packed, "norm.weight": norm.half()})


def test_a_selection_hides_no_sign_of_packing(tmp_path):
    packed = bitsandbytes(torch.bfloat16)
    path = save(packed, tmp_path / "a.pt")
    options = {"include": [WEIGHT, "*.absmax"], "rename": {".*absmax": "b", f"^{WEIGHT}": "a"}}
    expected = {"a": packed[WEIGHT], "b": packed[f"{WEIGHT}.absmax"]}
    assert_same(load(path, dtype="float16", **options), expected)


def test_codes_under_a_float_dtype_are_not_quantized_again(tmp_path):
    with refused("already quantized"):
        load(save(bitsandbytes(torch.bfloat16), tmp_path / "a.pt"), quantize="int8")
