"""Live tensors as the engine's source, and boxes of a file as its sink."""

import gc
import os
import tempfile
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import product
from operator import xor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_same,
    glm_quantized,
    random,
    raw_bytes,
    refused,
    torch_load,
    torch_writer,
    views_of_all_strides,
    write_live,
)

from lazyload.conversion.write import Part, finish_file, reserve_file, write_parts
from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import arithmetic, cast
from lazyload.core.manifest import Absent, Record, Stored
from lazyload.core.slicing import concatenate, crop
from lazyload.engine import staging
from lazyload.engine.engine import ReadOptions
from lazyload.engine.progress import Progress
from lazyload.quantization import SCHEMES
from lazyload.runtime import devices
from lazyload.runtime import live as live_module
from lazyload.runtime.calculate import calculate
from lazyload.runtime.live import live
from lazyload.runtime.memory import storage_of


@pytest.fixture(params=["in place", "through torch"])
def route(request, monkeypatch):
    if request.param == "through torch":  # as a GPU without a driver
        monkeypatch.setattr(devices, "cuda_target", lambda _: (0, 0))
        monkeypatch.setattr(live_module, "_has_driver", lambda: False)


@pytest.mark.parametrize("buffer_bytes", [64 << 10, 32 << 20])
def test_any_strides_are_written_as_their_values(tmp_path, route, buffer_bytes):
    tensors = views_of_all_strides()
    written = write_live(tmp_path, {n: live(n, t) for n, t in tensors.items()}, buffer_bytes)
    assert_same(written, tensors)


def test_every_dtype_keeps_its_bytes(tmp_path, route):
    data = torch.arange(256).to(torch.uint8).view(4, 64)
    for name in filter(lambda name: hasattr(torch, name), DTYPES):
        own = data % 2 if name == "bool" else data
        tensor = live(name, own.view(getattr(torch, name))[::2])
        writer, path = torch_writer({"a": tensor}), str(tmp_path / name)
        reserve_file(path, writer)
        finish_file(path, writer, {"a": write(path, writer, [Part("a", (0, 0), tensor)])["a"][0]})
        assert zipfile.ZipFile(path).read("archive/data/0") == raw_bytes(own[::2]), name


def test_casts_and_quantization_apply_on_the_way(tmp_path, route):
    name, weight = "a.dense.weight", random(900, 2000).t()
    tensors = SCHEMES["int4"].apply(name, live(name, weight))
    tensors["wide"] = cast(live("wide", weight), DTYPES["float32"])
    expected = {**glm_quantized({name: weight.contiguous()}, 4), "wide": weight.float()}
    assert_same(write_live(tmp_path, tensors), expected)


def test_a_leaf_keeps_its_memory_alive(tmp_path):
    parameter = torch.nn.Parameter(torch.full((1 << 20,), 3.0))
    leaf = live("a", parameter)
    parameter.data = torch.zeros(1)
    del parameter
    gc.collect()
    assert write_live(tmp_path, {"a": leaf})["a"].eq(3).all()


def test_a_storage_that_is_freed_meanwhile(tmp_path):
    tensor = torch.ones(1 << 20)
    leaf = live("a", tensor)
    storage_of(tensor).resize_(0)
    with refused("'a'", "freed"):
        write_live(tmp_path, {"a": leaf})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8), "quantized"),
        (lambda: getattr(torch, "nested", torch).nested_tensor([torch.ones(2)]), "nested"),
    ],
)
def test_a_tensor_without_plain_values_is_refused_by_name(make, cause):
    with refused("'the.name'", cause):
        live("the.name", make())


def write(path, writer, parts, is_shared=False):
    reading = ReadOptions()
    return write_parts(path, writer, parts, reading, calculate, Progress(), is_shared=is_shared)


def test_an_absent_shard_can_be_planned_with_but_not_read(tmp_path):
    own = random(3, 4)
    absent = Stored(DTYPES["float16"], (3, 4), 24, Record(Absent("w", 24), 0, 24, None))
    whole = concatenate([live("w", own), absent, live("w", own)], 1)
    ends = concatenate([crop(whole, (slice(0, 3), slice(at, at + 4))) for at in (0, 8)], 0)
    assert_same(write_live(tmp_path, {"w": ends}), {"w": torch.cat([own, own])})
    with refused("'w'", "another rank"):
        write_live(tmp_path, {"w": whole})


def cuts_of(length):
    edges = st.lists(st.integers(0, length), max_size=2).map(lambda e: [0, *sorted(e), length])
    return edges.map(lambda e: [slice(*pair) for pair in zip(e, e[1:])])


def expression_and_values(kind):
    values = random(5, 40, 130)
    if kind == "cast":
        return cast(live("a", values), DTYPES["float32"]), values.float()
    if kind == "turned":
        return live("a", values.transpose(1, 2)), values.transpose(1, 2)
    if kind == "computed":
        return arithmetic("mul", live("a", values.float()), 2), values.float() * 2
    if kind == "quantized":
        name = "a.dense.weight"
        codes = SCHEMES["int8"].apply(name, live(name, values[0]))[name]
        return codes, glm_quantized({name: values[0]}, 8)[name]
    return live("a", values), values


# A disk refuses the unaligned direct writes that a shared file gets. tmpfs takes them, as NFS does.
FOLDERS = [None, "/dev/shm"] if os.access("/dev/shm", os.W_OK) else [None]


@given(st.data(), st.sampled_from(["plain", "cast", "turned", "computed", "quantized"]))
def test_writers_of_boxes_make_one_file_and_one_crc(data, kind):
    tensor, expected = expression_and_values(kind)
    boxes = list(product(*(data.draw(cuts_of(length)) for length in tensor.shape)))
    parts = [Part("a", tuple(cut.start for cut in box), crop(tensor, box)) for box in boxes]
    is_shared, parent = data.draw(st.booleans()), data.draw(st.sampled_from(FOLDERS))
    writer = torch_writer({"a": tensor})
    with tempfile.TemporaryDirectory(dir=parent) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging, "BLOCK_BYTES", data.draw(st.sampled_from([1000, 5000, 1 << 22])))
        path = os.path.join(folder, "a.pt")
        reserve_file(path, writer)
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(lambda n: write(path, writer, parts[n::3], is_shared), range(3))
        crcs, sizes = zip(*(result["a"] for result in results if result))
        assert (reduce(xor, crcs), sum(sizes)) == (zlib.crc32(raw_bytes(expected)), tensor.nbytes)
        finish_file(path, writer, {"a": reduce(xor, crcs)})
        assert_same(torch_load(path)["module"], {"a": expected})


def test_a_part_must_be_a_box_of_its_tensor(tmp_path):
    tensor = live("a", random(4, 4))
    with pytest.raises(ValueError, match="no box of 'a'"):
        write(str(tmp_path), torch_writer({"a": tensor}), [Part("a", (0, 1), tensor)])
