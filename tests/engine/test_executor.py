"""Any box or view of any expression, to any sink, against the same steps in eager torch."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from arrays import boxes_in
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, glm_quantized, random, raw_bytes, save

from lazyload.api.arguments import open_catalog
from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import arithmetic, cast
from lazyload.core.slicing import concatenate, crop
from lazyload.core.strides import contiguous_strides
from lazyload.core.views import Geometry, IrregularView, select
from lazyload.engine import staging
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.engine.sink import FileSink
from lazyload.planning.requests import HOST, Medium, Place, Request
from lazyload.quantization import SCHEMES
from lazyload.runtime import places
from lazyload.runtime.calculate import calculate
from lazyload.runtime.sink import TensorSink

FLOATS = ["float16", "bfloat16", "float32", "float64"]
LEAVES = {
    "plain": random(4, 6, seed=0),
    "transposed": random(6, 4, dtype=torch.float32, seed=1).t(),
    "stepped": random(4, 12, dtype=torch.bfloat16, seed=2)[:, ::2],
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = save(LEAVES, tmp_path_factory.mktemp("leaves") / "a.pt")
    return open_catalog(path, {}).layout.probe.tensors


def draw_floats(data, stored, depth=3):
    """An expression of the leaves' shape, with its values."""
    kind = data.draw(st.sampled_from(["leaf", "cast", "join", "add"] if depth else ["leaf"]))
    if kind == "leaf":
        name = data.draw(st.sampled_from(list(LEAVES)))
        return stored[name], LEAVES[name]
    tensor, values = draw_floats(data, stored, depth - 1)
    if kind == "cast":
        dtype = data.draw(st.sampled_from(FLOATS))
        return cast(tensor, DTYPES[dtype]), values.to(getattr(torch, dtype))
    other, others = draw_floats(data, stored, depth - 1)
    other, others = cast(other, tensor.dtype), others.to(values.dtype)
    if kind == "add":
        return arithmetic("div", arithmetic("add", tensor, other), 4), (values + others) / 4
    axis, at = data.draw(st.integers(0, 1)), data.draw(st.integers(0, 4))
    first, rest = [slice(0, 4), slice(0, 6)], [slice(0, 4), slice(0, 6)]
    first[axis], rest[axis] = slice(0, at), slice(at, values.shape[axis])
    first, rest = tuple(first), tuple(rest)
    joined = concatenate([crop(tensor, first), crop(other, rest)], axis)
    return joined, torch.cat([values[first], others[rest]], axis)


def quantized_results(stored, bits):
    """The codes, and then the scales, each with its values."""
    name = "a.dense.weight"
    halves = [cast(stored[leaf], DTYPES["float16"]) for leaf in ("plain", "transposed")]
    results = SCHEMES[f"int{bits}"].apply(name, concatenate(halves, 1))
    weight = torch.cat([LEAVES["plain"], LEAVES["transposed"].half()], 1)
    expected = glm_quantized({name: weight}, bits)
    return [(tensor, expected[result]) for result, tensor in results.items()]


def draw_quantized(data, stored):
    bits, name, (tensor, values) = (
        data.draw(st.sampled_from([4, 8])),
        "a.dense.weight",
        draw_floats(data, stored),
    )
    result, tensor = data.draw(
        st.sampled_from([*SCHEMES[f"int{bits}"].apply(name, tensor).items()])
    )
    return tensor, glm_quantized({name: values}, bits)[result]


def draw_part(data, tensor, values):
    for _ in range(data.draw(st.integers(0, 2))):
        box = data.draw(boxes_in(values.shape))
        tensor, values = crop(tensor, box), values[box]
    if values.dim() == 2 and data.draw(st.booleans()):
        strides = contiguous_strides(tensor.shape, 1)
        try:
            return select(tensor, Geometry(tensor.shape[::-1], strides[::-1], 0)), values.t()
        except IrregularView:
            pass
    return tensor, values


def run(request, sink, calculate=calculate):
    with Executor([request], ReadOptions(), Progress(), calculate) as executor:
        executor.run([request], sink)


@given(st.data(), st.sampled_from([16, 100, 1 << 22]))
def test_every_sink_gets_what_torch_computes(stored, data, block_bytes):
    draw = data.draw(st.sampled_from([draw_floats, draw_floats, draw_quantized]))
    tensor, expected = draw_part(data, *draw(data, stored))
    expected = expected.reshape(tensor.shape)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "BLOCK_BYTES", block_bytes)
        for step, is_opaque in ((1, False), (2, False), (1, True)):
            target = torch.zeros(*expected.shape, step, dtype=expected.dtype)[..., 0]
            place = Place(Medium.OPAQUE, "cpu") if is_opaque else places.memory_of(target)
            run(Request("a", tensor, place), TensorSink([target]))
            assert_same({"a": target}, {"a": expected})

        path = Path(folder, "out")
        path.touch()
        request = Request("a", tensor, Place(Medium.FILE))
        sink = FileSink(str(path), [(8, 8 + tensor.nbytes)], [request], [8])
        run(request, sink)
        sink.finish()
        assert path.read_bytes()[8:] == raw_bytes(expected)


class SlowSink(TensorSink):
    """Takes a block only after the next has been read."""

    def put(self, index, blocks):
        super().put(index, (time.sleep(0.01) or block for block in blocks))


def test_reading_ahead_in_a_row_wider_than_a_block_spares_the_block_in_use(stored, monkeypatch):
    (codes, expected), _ = quantized_results(stored, 8)
    monkeypatch.setattr(staging, "BLOCK_BYTES", 5)
    target = torch.zeros_like(expected)
    run(Request("a", codes, Place(Medium.OPAQUE, "cpu")), SlowSink([target]))
    assert_same({"a": target}, {"a": expected})


def test_a_few_columns_of_codes_are_staged_in_bounded_blocks(stored, monkeypatch):
    (codes, expected), _ = quantized_results(stored, 8)
    monkeypatch.setattr(staging, "BLOCK_BYTES", 40)
    sizes = []

    def measure(name, block, operands):
        (operand,) = operands
        sizes.append(operand.tensor.nbytes)
        calculate(name, block, iter([operand]))

    box, target = (slice(0, 4), slice(3, 4)), torch.zeros(4, 1, dtype=torch.int8)
    run(Request("a", crop(codes, box), places.memory_of(target)), TensorSink([target]), measure)
    assert_same({"a": target}, {"a": expected[box]})
    assert max(sizes) <= 40 < codes.nbytes


def test_resting_waits_for_the_read_of_another_thread(stored):
    is_reading, reports = threading.Event(), []

    class Slow(Progress):
        def advance(self, nbytes):
            is_reading.set()
            time.sleep(0.1)
            reports.append(nbytes)

    requests, target = [Request("a", stored["plain"], HOST)], torch.zeros_like(LEAVES["plain"])
    executor = Executor(requests, ReadOptions(), Slow(), calculate)
    with executor, ThreadPoolExecutor(1) as pool:
        reading = pool.submit(executor.run, requests, TensorSink([target]))
        assert is_reading.wait(60)
        executor.rest()
        assert reports
        reading.result()
    assert_same({"a": target}, {"a": LEAVES["plain"]})


@pytest.mark.parametrize("block_bytes", [24, 1 << 22])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("medium", [Medium.HOST, Medium.OPAQUE])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_weight_is_read_once_for_its_codes_and_scales(
    stored, monkeypatch, block_bytes, bits, medium, dtype
):
    (codes, expected_codes), (scales, expected_scales) = quantized_results(stored, bits)
    monkeypatch.setattr(staging, "BLOCK_BYTES", block_bytes)
    tensors = {"scales": cast(scales, DTYPES[dtype]), "other": stored["plain"], "codes": codes}
    expected = {
        "scales": expected_scales.to(getattr(torch, dtype)),
        "other": LEAVES["plain"],
        "codes": expected_codes,
    }
    requests = [Request(name, tensor, Place(medium, "cpu")) for name, tensor in tensors.items()]
    targets, progress, reports = [torch.zeros_like(t) for t in expected.values()], Progress(), []
    progress.advance = reports.append
    with Executor(requests, ReadOptions(), progress, calculate) as executor:
        executor.run(requests, TensorSink(targets))
    assert_same(dict(zip(tensors, targets)), expected)
    assert sum(reports) == 2 * stored["plain"].nbytes + stored["transposed"].nbytes
