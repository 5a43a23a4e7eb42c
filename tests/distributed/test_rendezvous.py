"""Restarted jobs, backends without a store, and ranks that are slow before they read."""

import gc
import os
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from ranks import Reused, free_port, run_ranks
from support import (
    assert_same,
    glm_rank,
    interrupted_elsewhere,
    load,
    on_progress,
    save_glm,
    whole_glm,
)

from lazyload.distributed.store import Store
from lazyload.storage.local import LocalStorage
from lazyload.storage.parallel import parallel_map


@pytest.fixture
def root(tmp_path):
    return save_glm(tmp_path / "ckpt", whole_glm(), 4)


def attempt(rank, root, port, number, counts, absent):
    dist.destroy_process_group()
    store = Reused(dist.TCPStore("127.0.0.1", port, is_master=False), number)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    dist.barrier()
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(counts[rank])
    time.sleep(0.3 * (3 - rank))  # those that have left no keys come first
    for _ in range(0 if rank in absent else 2):
        loaded = load(root, timeout=1 if absent else 10)
        assert_same(loaded, glm_rank(whole_glm(), rank, 4))


@pytest.mark.parametrize("counts", [(1, 1, 0, 0), (0, 0, 0, 0)])
def test_ranks_meet_after_a_restart_whatever_their_agents_have_counted(root, counts):
    agent = dist.TCPStore("127.0.0.1", free_port(), 1, is_master=True)
    failed = run_ranks(attempt, root, agent.port, 0, [0] * 4, [2, 3])
    assert "rank 2, rank 3 did not arrive" in failed[0].error
    outcomes = run_ranks(attempt, root, agent.port, 1, counts, [])
    assert [outcome.error for outcome in outcomes] == [""] * 4


def without_the_first(rank, root):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "0"
    try:
        if rank:
            load(root, timeout=1)
    finally:
        dist.barrier()


def test_a_restartable_job_names_its_first_rank_if_that_never_comes(root):
    for outcome in run_ranks(without_the_first, root)[1:]:
        assert "rank 0 did not arrive in 1 s" in outcome.error


def test_a_frozen_store_neither_hides_a_ctrl_c_nor_stops_the_close():
    asked, thawed = threading.Event(), threading.Event()
    store = Store(SimpleNamespace(add=lambda *_: asked.set() or thawed.wait()), 600)
    with closing(store), interrupted_elsewhere(asked):
        store.add("key")
    thawed.set()


def over_mpi(rank, root):
    dist.get_backend = lambda *_: "mpi"  # torch's wheels are built without it
    assert_same(load(root, concurrency=None), glm_rank(whole_glm(), rank, 4))
    load(root)


def test_a_group_without_a_store_is_told_the_way_out(root):
    for outcome in run_ranks(over_mpi, root):
        assert "an MPI group has none. Use gloo or NCCL; concurrency=None" in outcome.error


def slow_index(rank, root, pauses):
    stat = LocalStorage.stat

    def slowly(*arguments):
        while pauses and rank == 1:
            time.sleep(pauses.pop())
        return stat(*arguments)

    LocalStorage.stat = slowly
    load(root, timeout=1.5)


def test_a_rank_that_works_through_a_long_index_outlasts_the_timeout(root):
    outcomes = run_ranks(slow_index, root, [0.1] * 40)
    assert [outcome.error for outcome in outcomes] == [""] * 4


def test_a_rank_whose_index_never_comes_does_not(root):
    outcomes = run_ranks(slow_index, root, [60], silent=[1])
    assert "rank 1 made no progress" in outcomes[0].error


def hangs_beside(rank, root):
    stat, main = LocalStorage.stat, threading.current_thread()

    def in_threads(*arguments):
        parallel_map(lambda _: threading.current_thread() is main or time.sleep(60), range(2))
        return stat(*arguments)

    if rank == 1:
        LocalStorage.stat = in_threads
    load(root, timeout=1.5)


def test_a_rank_that_polls_for_a_hung_thread_times_out(root):
    outcomes = run_ranks(hangs_beside, root, silent=[1], seconds=50)
    assert "rank 1 made no progress" in outcomes[0].error


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_in_mid_load_collects_garbage(root, monkeypatch):
    statuses = []

    def fork():
        pid = os.fork()
        if not pid:
            os._exit(0 if gc.isenabled() else 1)
        statuses.append(os.waitpid(pid, 0)[1])

    on_progress(monkeypatch, fork)
    load(root, 0)
    assert set(statuses) == {0}
