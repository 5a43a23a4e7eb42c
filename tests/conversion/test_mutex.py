"""A second process comes while the first is putting its files in place."""

import errno
import fcntl
import itertools
import os
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from support import (
    assert_same,
    flip_byte_of,
    glm_rank,
    interrupted_elsewhere,
    load,
    no_locks,
    refused,
    save_glm,
    states,
    whole_glm,
)

import lazyload
from lazyload.conversion import locks
from lazyload.conversion.switch import finish_switch, switch
from lazyload.conversion.work_folder import WorkFolder

CONFIG = {"model_parallel_size": 2}


@pytest.fixture
def out(tmp_path):
    lazyload.convert(save_glm(tmp_path / "old", whole_glm(), 2, config=CONFIG), tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def new(tmp_path):
    return save_glm(tmp_path / "new", whole_glm(seed=1), 2, config=CONFIG)


@pytest.fixture
def without_locks(monkeypatch):
    monkeypatch.setattr(fcntl, "flock", no_locks)


def as_job(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")


@contextmanager
def overtaken(out, step, other, seconds):
    """`other` gets `seconds` after the switch's `step`th sync or rename. Yields its thread."""
    thread, steps = threading.Thread(target=other), itertools.count(1)

    def pausing(call):
        def paused(*arguments):
            call(*arguments)
            is_switching = (out / ".lazyload-unfinished/old").exists()
            if is_switching and not thread.ident and next(steps) == step:
                thread.start()
                thread.join(seconds)

        return paused

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "fsync"):
            patch.setattr(os, name, pausing(getattr(os, name)))
        yield thread
    thread.join()


def attempt(source, out):
    with suppress(lazyload.CheckpointError):
        lazyload.convert(source, out)


def with_eacces(flock):
    def refusing(*arguments):
        try:
            flock(*arguments)
        except BlockingIOError:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES)) from None

    return refusing


@pytest.mark.parametrize("is_job", [False, True])
@pytest.mark.parametrize("flock", [no_locks, with_eacces(fcntl.flock)])
def test_a_newcomer_waits_however_slow_the_commit(out, new, monkeypatch, flock, is_job):
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "STALE_SECONDS", 2)
    if is_job:
        as_job(monkeypatch)
    with overtaken(out, 5, lambda: attempt(new, out), 3) as other:
        lazyload.convert(new, out, force=True)
    assert other.ident
    assert_same(load(out, world_size=1), whole_glm(seed=1))
    assert len(os.listdir(out)) == 3


@pytest.fixture
def impatient(monkeypatch, without_locks):
    """A marker stays as it is, as a frozen owner's does, and soon seems stale."""
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    monkeypatch.setattr(locks, "itertools", SimpleNamespace(count=lambda: itertools.repeat(0)))


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize("step", range(1, 9))
def test_a_frozen_process_that_was_taken_for_dead_destroys_nothing(out, new, step):
    before = states(out.iterdir())
    with overtaken(out, step, lambda: attempt(new, out), 60), refused("can't be written"):
        lazyload.convert(new, out, force=True)
    assert states(out.glob("[!.]*")) == before
    assert_same(load(out, world_size=1), whole_glm())


def test_a_process_that_wakes_does_not_go_on_with_its_successors_switch(tmp_path, monkeypatch):
    work, is_halfway, may_go_on = tmp_path / "work", threading.Event(), threading.Event()
    work.mkdir()
    for name in ("first", "second"):
        (work / name).write_text(name)
    (tmp_path / "a").write_text("old")
    replace = os.replace

    def second():
        finish_switch(work)
        switch(work, {"a": work / "second"}, [])

    def pausing(link, path):
        replace(link, path)
        if not other.ident:
            other.start()
            is_halfway.wait(60)
        elif threading.current_thread() is other:
            is_halfway.set()
            may_go_on.wait(60)

    other = threading.Thread(target=second)
    monkeypatch.setattr(os, "replace", pausing)
    with pytest.raises(FileNotFoundError):
        switch(work, {"a": work / "first"}, [])
    assert (tmp_path / "a").read_text() == "old"
    may_go_on.set()
    other.join()
    assert (tmp_path / "a").read_text() == "second"


def test_a_marker_that_was_left_without_locks_does_not_outlast_a_run_with_them(out, new):
    (out / ".lazyload-unfinished").mkdir()
    (out / ".lazyload-unfinished/busy").touch()
    first, _ = lazyload.convert(new, out, force=True)
    flip_byte_of(first, glm_rank(whole_glm(seed=1), 0, 2)["transformer.word_embeddings.weight"])
    lazyload.convert(new, out, force=True)
    assert_same(load(out, world_size=1), whole_glm(seed=1))


@pytest.mark.usefixtures("without_locks")
def test_without_locks_a_killed_owner_is_waited_out(out, new, monkeypatch):
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    (out / ".lazyload-unfinished").mkdir()
    (out / ".lazyload-unfinished/busy").touch()
    lazyload.convert(new, out, force=True)
    assert_same(load(out, world_size=1), whole_glm(seed=1))
    assert len(os.listdir(out)) == 3


@pytest.mark.usefixtures("without_locks")
def test_without_locks_a_process_that_leaves_waits_for_anothers_commit(tmp_path):
    path, has_joined, may_leave = tmp_path / "work", threading.Event(), threading.Event()

    def join_and_leave():
        with WorkFolder(path).claim(tmp_path, "job", keep_finished=True):
            has_joined.set()
            may_leave.wait(60)

    work, other = WorkFolder(path), threading.Thread(target=join_and_leave)
    with work.claim(tmp_path, "job", keep_finished=True):
        with WorkFolder(path).claim(tmp_path, "job", keep_finished=True):
            pass  # its end removes the folder
        other.start()
        has_joined.wait(60)
        with work.mutex():
            copy = work.new_path(".copy")
            copy.touch()
            may_leave.set()
            other.join(0.5)
            assert copy.exists()
        other.join()
    assert not path.exists()


def test_a_jobs_late_process_leaves_the_finished_files_alone(tmp_path, new, monkeypatch):
    as_job(monkeypatch)
    out = tmp_path / "out"
    lazyload.convert(new, out)
    before, config = states(out.iterdir()), (out / "model_config.json").read_bytes()
    lazyload.convert(new, out)
    assert states(out.iterdir()) == before
    (out / "model_config.json").write_bytes(config.replace(b"2", b"3"))
    lazyload.convert(new, out)
    assert (out / "model_config.json").read_bytes() == config


@pytest.mark.parametrize("flock", [fcntl.flock, no_locks])
def test_ctrl_c_ends_the_wait_for_another_process(out, new, monkeypatch, flock):
    asked = threading.Event()
    monkeypatch.setattr(fcntl, "flock", lambda *arguments: asked.set() or flock(*arguments))
    with WorkFolder(out / ".lazyload-unfinished").mutex():
        asked.clear()
        with interrupted_elsewhere(asked):
            lazyload.convert(new, out, force=True)
    assert_same(load(out, world_size=1), whole_glm())
