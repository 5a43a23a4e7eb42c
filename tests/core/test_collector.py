"""The garbage collector is paused for work on many tensors, and never through a wait."""

import gc
import threading
import time
import weakref

import pytest
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import save_file
from support import load, module_of, on_progress, random, save

import lazyload
from lazyload.core.collector import collector_paused, with_collector

WEIGHTS = {"a.q_proj.weight": random(600, 600)}
CALLS = {
    "load": load,
    "quantize": lambda path: load(path, quantize="int8"),
    "load_into": lambda path: lazyload.load_into(module_of(WEIGHTS), path),
    "iter_tensors": lambda path: list(lazyload.iter_tensors(path, device="cpu")),
}


@pytest.fixture
def path(tmp_path):
    return save(WEIGHTS, tmp_path / "a.pt")


@pytest.fixture
def while_reading(monkeypatch):
    """Whether the collector was on, at each of the engine's reports."""
    seen = []
    on_progress(monkeypatch, lambda: seen.append(gc.isenabled()))
    return seen


@pytest.mark.parametrize("call", CALLS)
def test_it_is_on_while_the_engine_reads(path, while_reading, call):
    CALLS[call](path)
    assert set(while_reading) == {True}


@pytest.mark.parametrize("call", [*CALLS.values(), lazyload.open_checkpoint], ids=[*CALLS, "open"])
def test_it_is_on_while_a_server_answers(path, server, call):
    seen = []
    server.answer = lambda request: (seen.append(gc.isenabled()), request.serve())
    save_file(WEIGHTS, path.with_suffix(".safetensors"))
    call(f"{server.url}/a.safetensors")
    assert set(seen) == {True}


class Node:
    pass


def is_garbage_collected(seconds):
    node = Node()
    node.itself, alive = node, weakref.ref(node)
    del node
    kept, end = [], time.monotonic() + seconds
    while alive() and time.monotonic() < end:
        kept += ([] for _ in range(1000))
        time.sleep(0.01)
    return alive() is None


def rank_with_another_thread(rank, path):
    """Rank 1 comes only once rank 0's other thread has tried to have garbage collected."""
    if rank == 1:
        dist.barrier()
        load(path)
        return None
    found = []

    def other_thread():
        time.sleep(1)
        found.append(is_garbage_collected(5))
        dist.barrier()

    threading.Thread(target=other_thread).start()
    load(path)
    return found


def test_another_threads_garbage_is_collected_while_a_rank_waits(path):
    outcomes = run_ranks(rank_with_another_thread, path, size=2)
    assert [(outcome.error, outcome.value) for outcome in outcomes] == [("", [True]), ("", None)]


def test_a_read_lifts_an_outer_pause_and_another_threads(path, while_reading):
    with collector_paused():
        load(path)
        thread = threading.Thread(target=load, args=(path,))
        thread.start()
        thread.join()
        assert not gc.isenabled()
    assert gc.isenabled()
    assert set(while_reading) == {True}


def test_overlapping_pauses_end_with_the_first():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert gc.isenabled()
    assert gc.isenabled()


def test_a_collector_that_the_program_turned_off_stays_off(path, while_reading):
    gc.disable()
    try:
        load(path)
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert set(while_reading) == {False}


def test_it_is_on_again_after_an_error(tmp_path):
    with pytest.raises(lazyload.CheckpointError):
        load(tmp_path / "absent.pt")
    assert gc.isenabled()


def test_a_wait_collects_at_the_usual_pace_and_no_sooner():
    @with_collector
    def wait():
        quiet = [[] for _ in range(100)]
        del quiet
        assert collections == []
        for _ in range(2):
            assert is_garbage_collected(5)
            assert gc.get_threshold() == thresholds

    thresholds, collections = gc.get_threshold(), []
    with collector_paused():
        gc.callbacks.append(lambda phase, _: collections.append(phase))
        try:
            plan = [[] for _ in range(200_000)]
            wait()
        finally:
            gc.callbacks.pop()
    del plan


def test_the_collectors_settings_are_left_as_they_were(path):
    before = gc.get_threshold(), list(gc.callbacks)
    load(path)
    assert (gc.get_threshold(), gc.callbacks) == before
