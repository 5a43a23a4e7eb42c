"""Two conversions into one destination, and two sources that look like one."""

import errno
import fcntl
import os
import shutil
import threading

import pytest
import torch
from ranks import CONTEXT
from safetensors.torch import save_file
from support import (
    assert_same,
    load,
    no_locks,
    on_progress,
    random,
    refused,
    save,
    save_glm,
    states,
    whole_glm,
)

import lazyload

RACES = 60


def race(source, destinations, barrier, answers):
    outcomes = []
    for destination in destinations:
        barrier.wait(60)
        try:
            outcomes.append(lazyload.convert(source, destination, world_size=1) and "")
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    answers.put((str(source), outcomes))


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
def test_every_race_has_one_winner_and_a_whole_result(tmp_path, seeds):
    sources = [save_glm(tmp_path / "a", whole_glm(seed=seeds[0]), 2), tmp_path / "b"]
    if seeds[1]:
        save_glm(sources[1], whole_glm(seed=seeds[1]), 2)
    else:
        sources[1].symlink_to(sources[0])
    names = [f"{n}/out{'.safetensors' if n % 3 == 0 else ''}" for n in range(RACES)]
    destinations, barrier, answers = (
        [tmp_path / n for n in names],
        CONTEXT.Barrier(2),
        CONTEXT.Queue(),
    )
    for source in sources:
        CONTEXT.Process(target=race, args=(source, destinations, barrier, answers)).start()
    outcomes = dict(answers.get(timeout=120) for _ in sources)
    for destination, *errors in zip(destinations, *(outcomes[str(s)] for s in sources)):
        assert errors.count("") == 1, errors
        assert max(errors).startswith("CheckpointError")
        assert "by another conversion" in max(errors) or "already exists" in max(errors)
        assert_same(load(destination), whole_glm(seed=seeds[errors.index("")]))
        assert not list(destination.parent.rglob(".*"))


@pytest.mark.parametrize("rival", [{}, {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "2"}])
@pytest.mark.parametrize("first", [{}, {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1"}])
def test_force_does_not_break_into_a_running_conversion(tmp_path, monkeypatch, first, rival):
    source, out, errors = save_glm(tmp_path / "a", whole_glm(), 2), tmp_path / "out", []

    def second():
        for name in first:
            monkeypatch.delenv(name)
        for name, value in rival.items():
            monkeypatch.setenv(name, value)
        with refused("being written by another conversion"):
            lazyload.convert(source, out, force=True)
        errors.append("refused")

    def once():
        if not errors:
            errors.append("started")
            thread = threading.Thread(target=second, daemon=True)
            thread.start()
            thread.join(20)

    for name, value in first.items():
        monkeypatch.setenv(name, value)
    on_progress(monkeypatch, once)
    lazyload.convert(source, out, progress=False)
    assert errors == ["started", "refused"]
    assert_same(load(out, world_size=1), whole_glm())


def lookalike(path, last):
    """They differ only in their very last element."""
    weights = {name: random(5000, seed=n) for n, name in enumerate("abcd")}
    weights["a"][-1] = weights["d"][-1] = last
    save_file(weights, path)
    os.utime(path, (0, 0))
    return weights


def stop_at_third_file(source, out):
    sync, files = os.fsync, set()

    def failing(fd):
        files.add(os.readlink(f"/proc/self/fd/{fd}"))
        if sum(name.endswith(".part") for name in files) == 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(fd)

    with pytest.MonkeyPatch.context() as patch, refused("No space left"):
        patch.setattr(os, "fsync", failing)
        lazyload.convert(source, out, max_shard_size=10_000)


def test_resuming_tells_a_lookalike_source_apart(tmp_path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out"
    lookalike(source, 1)
    stop_at_third_file(source, out)
    weights = lookalike(source, 2)
    with refused("--force"):
        lazyload.convert(source, out, max_shard_size=10_000)
    lazyload.convert(source, out, max_shard_size=10_000, force=True)
    assert_same(load(out), weights)


def test_resuming_from_a_true_copy_keeps_the_finished_files(tmp_path):
    source, out = tmp_path / "in.safetensors", tmp_path / "out"
    weights = lookalike(source, 1)
    stop_at_third_file(source, out)
    kept = states(out.rglob("*.done"))
    paths = lazyload.convert(
        shutil.copy2(source, tmp_path / "copy.safetensors"), out, max_shard_size=10_000
    )
    assert len(kept) == 2
    assert kept < states(paths)
    assert_same(load(out), weights)


def test_processes_of_one_job_with_lookalike_sources_never_mix_them(tmp_path, monkeypatch):
    sources, out, results = [tmp_path / f"{n}.safetensors" for n in (0, 1)], tmp_path / "out", []
    weights = [lookalike(path, n) for n, path in enumerate(sources)]
    monkeypatch.setenv("WORLD_SIZE", "2")

    def convert(rank):
        monkeypatch.setenv("RANK", str(rank))
        try:
            lazyload.convert(sources[rank], out, max_shard_size=10_000)
            results.append(rank)
        except lazyload.CheckpointError as error:
            results.append(str(error))

    second, replace = threading.Thread(target=convert, args=[1]), os.replace

    def let_the_other_in(*paths):
        replace(*paths)
        if not second.ident:
            second.start()
            second.join(1)

    monkeypatch.setattr(os, "replace", let_the_other_in)
    convert(0)
    second.join()
    assert any("other values" in str(r) or "already exists" in str(r) for r in results)
    for rank in {0, 1}.intersection(results):
        assert_same(load(out), weights[rank])


def test_the_same_bytes_under_swapped_names_are_another_source(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    values = random(2, 6)
    for weights in ({"w": values}, {"w": values.view(6, 2)}):
        os.utime(save(weights, tmp_path / "in.pt"), (0, 0))
        lazyload.convert(tmp_path / "in.pt", tmp_path / "out", force=True)
        assert_same(load(tmp_path / "out"), weights)


def test_ties_hold_across_parts(tmp_path):
    table = random(500)
    source = save({"table": table, "other": random(500), "head": table}, tmp_path / "in.pt")
    assert len(lazyload.convert(source, tmp_path / "out", max_shard_size=1000)) == 3
    loaded = load(tmp_path / "out")
    assert loaded["head"] is loaded["table"]
    assert torch.equal(loaded["head"], table)


@pytest.mark.parametrize("processes", ["1", "2"])
def test_without_locks_a_failed_commit_is_still_an_error(tmp_path, monkeypatch, processes):
    old, new = (save_glm(tmp_path / str(n), whole_glm(seed=n), 2, config={"x": 1}) for n in (0, 1))
    lazyload.convert(old, tmp_path / "out")
    sync = os.fsync

    def failing(fd):
        if os.readlink(f"/proc/self/fd/{fd}").endswith(".copy"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(fd)

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", processes)
    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(os, "fsync", failing)
    with refused("No space left"):
        lazyload.convert(new, tmp_path / "out", force=True)
    assert_same(load(tmp_path / "out", world_size=1), whole_glm(seed=0))


def work_in_job(rank, has_locks, source, destinations, barrier, answers):
    if not has_locks:
        fcntl.flock = no_locks
    os.environ.update(RANK=str(rank), WORLD_SIZE="3")
    errors = []
    for destination in destinations:
        barrier.wait(60)
        try:
            paths = lazyload.convert(source, destination, force=destination.name == "old")
            errors += [f"{path} is missing" for path in paths if not path.exists()]
        except Exception as error:
            errors.append(repr(error))
    answers.put(errors)


@pytest.mark.parametrize("has_locks", [True, False])
def test_all_processes_of_a_job_succeed_and_leave_nothing_behind(tmp_path, has_locks):
    source = save_glm(tmp_path / "in", whole_glm(), 2, config={"model_parallel_size": 2})
    old = save_glm(tmp_path / "earlier", whole_glm(seed=1), 2)
    destinations = [tmp_path / str(n) / ("old" if n % 2 else "new") for n in range(RACES // 2)]
    for destination in destinations[1::2]:
        lazyload.convert(old, destination)
    barrier, answers = CONTEXT.Barrier(3), CONTEXT.Queue()
    for rank in range(3):
        arguments = rank, has_locks, source, destinations, barrier, answers
        CONTEXT.Process(target=work_in_job, args=arguments).start()
    assert [answers.get(timeout=120) for _ in range(3)] == [[], [], []]
    for destination in destinations:
        assert_same(load(destination, world_size=1), whole_glm())
        assert len(os.listdir(destination)) == 3
