"""Reads past the page cache, and the memory that they and the windows hold together."""

import os
import threading

import pytest
import torch
from support import assert_same, flip_byte_of, load, python, refused, save

from benchmarks.measure import MIB, ROOT, set_cache
from lazyload.core.dtypes import UINT8
from lazyload.core.manifest import Extent, Record, Source, Stored
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.planning.requests import HOST, Request
from lazyload.runtime.calculate import calculate
from lazyload.runtime.sink import TensorSink

NBYTES = 5 * MIB + 77


def noise(nbytes):
    return torch.randint(256, (nbytes,), dtype=torch.uint8)


def read_direct(path, ranges, targets):
    status = path.stat()
    extent = Extent(str(path), 0, status.st_size, status.st_size, status.st_mtime_ns)
    source = Source("a", status.st_size, (extent,))
    views = [Stored(UINT8, (n,), n, Record(source, at, n, None)) for at, n in ranges]
    requests = [Request("a", view, HOST) for view in views]
    with Executor(requests, ReadOptions(io="direct"), Progress(), calculate) as executor:
        executor.run(requests, TensorSink(targets))


@pytest.mark.parametrize("offset", [0, 1, 4095, 4096, 2 * MIB - 200_000])
def test_a_direct_read_fills_its_place_and_nothing_else(tmp_path, offset):
    data, path = noise(NBYTES), tmp_path / "a"
    path.write_bytes(data.numpy().tobytes())
    for past_page in (0, 1, 64, 4095):
        for nbytes in (NBYTES - offset, 32 * 4096, 32 * 4096 + 4095):
            room = torch.zeros(nbytes + 3 * 4096, dtype=torch.uint8)
            start = -room.data_ptr() % 4096 + 4096 + past_page
            target = room[start : start + nbytes]
            read_direct(path, [(offset, nbytes)], [target])
            assert torch.equal(target, data[offset : offset + nbytes])
            assert not target.zero_().any() | room.any()


def test_two_records_with_one_place_leave_their_values(tmp_path):
    data, path = noise(MIB), tmp_path / "a"
    path.write_bytes((b"odd" + data.numpy().tobytes() + bytes(MIB - 3)) * 16)
    target = torch.zeros_like(data)
    read_direct(path, [(2 * MIB * n + 3, MIB) for n in range(16)], [target] * 16)
    assert torch.equal(target, data)


def test_bytes_from_a_cold_disk_are_checked(tmp_path):
    weights = {"a": noise(NBYTES)}
    path = save(weights, tmp_path / "a.pt")
    flip_byte_of(path, weights["a"])
    set_cache(path, warm=False)
    with refused("a fails its CRC"):
        load(path)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_of_another_thread_spoil_no_read(tmp_path):
    weights, stop = {"a": noise(64 * MIB)}, threading.Event()
    path = save(weights, tmp_path / "a.pt")

    def fork():
        while not stop.is_set():
            os.waitpid(os.fork() or os._exit(0), 0)

    forker = threading.Thread(target=fork)
    forker.start()
    try:
        loaded = load(path, io="direct", verify=False)
    finally:
        stop.set()
        forker.join()
    assert_same(loaded, weights)


PEAKS = """import os, sys, pathlib, torch, lazyload
from benchmarks.measure import drop_half, measured, set_cache
path = pathlib.Path(sys.argv[1])
os.sched_getaffinity = lambda _: range(64)
for dtype in (torch.float16, torch.bfloat16):
    weight = torch.nn.Parameter(torch.zeros(64 << 20, dtype=dtype))
    model = torch.nn.ParameterDict({"weight": weight})
    lazyload.load_into(model, path)  # for its imports
    for cache in ("warm", "cold", "half"):
        set_cache(path, cache != "cold")
        if cache == "half":
            drop_half(path)
        with measured() as result:
            lazyload.load_into(model, path)
        print(result["rss_bytes"])"""


def test_slots_and_windows_together_stay_within_the_buffer(tmp_path):
    path = save({"weight": torch.ones(64 * MIB, dtype=torch.float16)}, tmp_path / "a.pt")
    peaks = list(map(int, python("-c", PEAKS, path, cwd=ROOT).stdout.split()))
    assert len(peaks) == 6
    assert max(peaks) <= 32 * MIB, [peak >> 20 for peak in peaks]
