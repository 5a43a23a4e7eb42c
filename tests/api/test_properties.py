"""Seeded random payloads, damage and reshards."""

import pickle
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import IO_MODES, assert_same, cut, load, random, rezip, save, save_shards, torch_load

import lazyload
from lazyload import CheckpointError, Replicate, Split
from lazyload.engine import staging

DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int64, torch.complex64]
DEGREES = st.sampled_from([1, 2, 3, 4, 6, 12])


@st.composite
def views(draw):
    """A few views of one storage, with any strides."""
    storage = (random(5000, dtype=torch.float32, seed=0) * 40).to(draw(st.sampled_from(DTYPES)))
    made = []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.lists(st.integers(0, 7), max_size=4))
        strides = [draw(st.sampled_from([0, 1, 2, 7, 49, 150])) for _ in shape]
        made.append(storage.as_strided(shape, strides, draw(st.integers(0, 1000))))
    return made


payloads = st.recursive(
    views() | st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("abé ", min_size=1, max_size=3), inner, max_size=3)
    ),
    max_leaves=6,
)


def flatten(value, name):
    if isinstance(value, torch.Tensor):
        return {name: value}
    if not isinstance(value, (dict, list, tuple)):
        return {}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flatten(item, f"{name}.{key}").items()}


@given(payloads, views(), st.sampled_from(["zip", "legacy", "deflated"]), st.sampled_from(IO_MODES))
def test_any_payload_equals_torch_load(payload, more, container, io):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.pt")
        save({"top": [payload, more]}, path, _use_new_zipfile_serialization=container != "legacy")
        expected = flatten(torch_load(path)["top"], "top")
        if container == "deflated":
            path = rezip(path, Path(folder, "b.pt"), compression=zipfile.ZIP_DEFLATED)
        assert_same(load(path, io=io), expected)
        assert_same(dict(lazyload.iter_tensors(path, device="cpu", io=io)), expected)


@given(views(), st.integers(16, 200), st.sampled_from([None, torch.float32]))
def test_any_view_survives_any_size_of_block(tensors, block_bytes, dtype):
    weights = {str(n): tensor for n, tensor in enumerate(tensors)}
    expected = {
        n: t.to(dtype) if dtype and t.is_floating_point() else t for n, t in weights.items()
    }
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "BLOCK_BYTES", block_bytes)
        path = save(weights, Path(folder, "a.pt"))
        assert_same(load(path, dtype=dtype), expected)
        (written,) = lazyload.convert(path, Path(folder, "out"), format="pt", dtype=dtype)
        assert_same(torch_load(written)["module"], expected)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("originals"), random(6, 5, seed=1)
    weights = {"a": base.t(), "b": base[2:], "c": torch.arange(7)}
    save({"module": weights, "step": (1, "x")}, folder / "zip")
    save({"module": weights}, folder / "legacy", _use_new_zipfile_serialization=False)
    rezip(folder / "zip", folder / "deflated", compression=zipfile.ZIP_DEFLATED)
    save_file({name: t.contiguous().clone() for name, t in weights.items()}, folder / "safetensors")
    lazyload.convert(folder / "zip", folder / "converted.safetensors")
    return folder, weights


edits = st.lists(
    st.tuples(
        st.integers(0, 1 << 16),
        st.integers(0, 4),
        st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, pickle.REDUCE, pickle.BUILD, b"9"]),
    ),
    min_size=1,
    max_size=3,
)


def mutate(data, edits):
    data, used = bytearray(data), len(data.replace(b"  ", b""))
    for place, removed, inserted in edits:
        start = place * 7919 % used
        data[start : start + (removed or len(inserted))] = inserted
    return bytes(data)


@settings(max_examples=400)
@given(edits=edits)
@pytest.mark.parametrize(
    "kind", ["zip", "pickle", "legacy", "deflated", "safetensors", "converted.safetensors"]
)
def test_a_mutated_file_gives_a_result_or_a_checkpoint_error(originals, kind, edits):
    folder, weights = originals
    path = folder / "mutated"
    if kind == "pickle":  # behind a correct CRC
        rezip(folder / "zip", path, lambda n, data: mutate(data, edits) if "pkl" in n else data)
    else:
        path.write_bytes(mutate((folder / kind).read_bytes(), edits))
    with suppress(CheckpointError):
        assert isinstance(lazyload.open_checkpoint(path).metadata, dict)
        loaded = load(path)
        if kind in ("zip", "deflated"):  # every byte that matters is under a checksum
            assert_same(loaded, weights)


@st.composite
def split_tensors(draw):
    parts = draw(st.sampled_from([(1,), (1, 1), (2, 1, 1), (1, 3)]))
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    axis = draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] *= 12 * sum(parts)
    return random(*shape, seed=draw(st.integers(0, 9))), Split(axis, parts)


@settings(max_examples=60)
@given(st.lists(split_tensors(), min_size=1, max_size=3), DEGREES, st.lists(DEGREES, max_size=3))
def test_any_chain_of_reshards_returns_the_original(tensors, saved, chain):
    def share(rank, degree):
        cuts = (cut(whole, rank, degree, rule.axis, rule.parts) for whole, rule in tensors)
        return {"norm": random(3, seed=0), **{f"w{n}": piece for n, piece in enumerate(cuts)}}

    rules = {"norm": Replicate(), **{f"w{n}": rule for n, (_, rule) in enumerate(tensors)}}
    with tempfile.TemporaryDirectory() as folder:
        path = save_shards(Path(folder, "start"), [share(rank, saved) for rank in range(saved)])
        for step, degree in enumerate(chain):
            assert_same(
                load(path, degree - 1, world_size=degree, rules=rules), share(degree - 1, degree)
            )
            source, path = path, Path(folder, str(step))
            format = ("safetensors", "pt")[step % 2]
            lazyload.convert(source, path, format=format, world_size=degree, rules=rules)
            rules = None  # the output carries them
        for rank in range(saved):
            assert_same(load(path, rank, world_size=saved, rules=rules), share(rank, saved))
        assert_same(load(path, world_size=1, rules=rules), share(0, 1))
