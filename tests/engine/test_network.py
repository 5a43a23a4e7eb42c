"""On a FUSE mount that counts what is asked of it."""

import os
import threading
import time
from contextlib import ExitStack

import pytest
import torch
from ranks import run_ranks
from safetensors.torch import save_file
from support import IO_MODES, assert_same, cut, flip_byte_of, load, random, refused, save

from benchmarks.measure import MIB, set_cache
from benchmarks.mount import NoMount, slow_mount, traffic
from lazyload import Split
from lazyload.distributed import turns


@pytest.fixture
def mount(tmp_path):
    with ExitStack() as stack:
        try:
            yield stack.enter_context(slow_mount(tmp_path, 5))
        except NoMount as reason:
            pytest.skip(str(reason))


def large():
    return {
        "a": random(48, MIB, seed=0),
        "small": random(7, seed=1),
        "b": random(999, 999, seed=2).t(),
    }


@pytest.mark.parametrize("io", IO_MODES)
def test_every_way_of_reading_gives_the_weights(tmp_path, mount, io):
    weights = {**large(), "a": random(3, MIB)}
    save(weights, tmp_path / "a.pt")
    assert_same(load(mount / "a.pt", io=io), weights)
    set_cache(mount / "a.pt", warm=False)
    assert_same(
        load(mount / "a.pt", io=io, dtype="float32"), {n: t.float() for n, t in weights.items()}
    )


def test_bytes_that_land_in_place_are_checked(tmp_path, mount):
    flip_byte_of(save(large(), tmp_path / "a.pt"), large()["a"])
    with refused("the data of a fails its CRC"):
        load(mount / "a.pt")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forks_of_another_thread_spoil_no_read(tmp_path, mount):
    weights, stop = large(), threading.Event()
    save(weights, tmp_path / "a.pt")

    def fork():
        while not stop.is_set():
            os.waitpid(os.fork() or os._exit(0), 0)

    forker = threading.Thread(target=fork)
    forker.start()
    try:
        loaded = load(mount / "a.pt", io="direct", verify=False)
    finally:
        stop.set()
        forker.join()
    assert_same(loaded, weights)


@pytest.mark.parametrize(
    ("buffer_size", "most"), [("32MiB", range(16, 130)), ("64KiB", range(1, 18))]
)
def test_the_queue_deepens_as_far_as_the_buffer_allows(tmp_path, mount, buffer_size, most):
    save({"a": random(48 if most[0] > 1 else 2, MIB)}, tmp_path / "a.pt")
    counts, stop = [], threading.Event()

    def watch():
        while not stop.wait(0.002):
            counts.append(len(os.listdir("/proc/self/task")))

    watcher = threading.Thread(target=watch)
    watcher.start()
    before = len(os.listdir("/proc/self/task"))
    load(mount / "a.pt", buffer_size=buffer_size)
    stop.set()
    watcher.join()
    assert max(counts) - before in most


def test_a_column_split_reads_through_the_gaps(tmp_path, mount):
    weight = random(1024, 8192)
    save_file({"w": weight}, tmp_path / "a.safetensors")
    loaded = load(mount / "a.safetensors", 1, world_size=4, rules={"w": Split(1)})
    assert torch.equal(loaded["w"], cut(weight, 1, 4, axis=1))
    assert traffic(mount).reads < 160  # of 128 KiB, where a row at a time would be 1,024


@pytest.mark.parametrize("dtype", [None, "float32", "float64"])
def test_each_of_many_files_is_opened_a_few_times(tmp_path, mount, dtype):
    weights = {f"w{n}": random(300, 300) for n in range(40)}
    for n, name in enumerate(weights):
        save_file({name: weights[name]}, tmp_path / f"model-{n + 1:05d}-of-00040.safetensors")
    assert set(load(mount, dtype=dtype)) == set(weights)
    assert traffic(mount).opens <= 3 * 40


def replica(rank, path, lagging):
    turns.MAX_LEAD_BYTES = 8 * MIB
    if rank == lagging:
        turns.log.addFilter(lambda record: "starts" in record.msg and time.sleep(2))
        turns.log.setLevel("INFO")
    if rank == 0:
        early = []
        threading.Timer(1.5, lambda: early.append(traffic(path.parent).nbytes)).start()
    loaded = load(path, buffer_size="2MiB" if lagging else "32MiB")
    assert_same(loaded, large())
    return early if rank == 0 else None


def test_replicas_fetch_each_byte_once(tmp_path, mount):
    nbytes = save(large(), tmp_path / "a.pt").stat().st_size
    assert [outcome.error for outcome in run_ranks(replica, mount / "a.pt", None)] == [""] * 4
    assert nbytes <= traffic(mount).nbytes < 1.2 * nbytes


def test_replicas_wait_for_one_that_lags(tmp_path, mount):
    """Or a file that is larger than the page cache would be gone from it by then."""
    nbytes = save(large(), tmp_path / "a.pt").stat().st_size
    first, second = run_ranks(replica, mount / "a.pt", 1, size=2)
    assert (first.error, second.error) == ("", "")
    assert 0 < first.value[0] < nbytes / 2
