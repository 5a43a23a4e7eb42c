"""A second process comes while the first is putting its files in place."""

import fcntl
import os
import threading
from contextlib import contextmanager, suppress

import pytest
from support import assert_same, interrupted_elsewhere, load, no_locks, save_glm, states, whole_glm

import lazyload
from lazyload.conversion import locks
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
def overtaken(source, out, step, seconds):
    """A second conversion gets `seconds` once the first has put `step` links in place."""

    def convert():
        with suppress(lazyload.CheckpointError):
            lazyload.convert(source, out)

    other, replace, steps = threading.Thread(target=convert), os.replace, []

    def pausing(link, path):
        replace(link, path)
        if not other.ident and os.path.islink(path):
            steps.append(path)
            if len(steps) == step:
                other.start()
                other.join(seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", pausing)
        yield
    other.join()


@pytest.mark.usefixtures("without_locks")
@pytest.mark.parametrize("is_job", [False, True])
def test_without_locks_a_newcomer_waits_however_slow_the_commit(out, new, monkeypatch, is_job):
    monkeypatch.setattr(locks, "STALE_SECONDS", 1.5)
    if is_job:
        as_job(monkeypatch)
    with overtaken(new, out, 1, 3):
        lazyload.convert(new, out, force=True)
    assert_same(load(out, world_size=1), whole_glm(seed=1))
    assert len(os.listdir(out)) == 3


@pytest.mark.usefixtures("without_locks")
@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_a_frozen_process_that_was_taken_for_dead_destroys_nothing(out, new, monkeypatch, step):
    monkeypatch.setattr(locks, "STALE_SECONDS", 0.2)
    monkeypatch.setattr(os, "utime", lambda *_: None)  # it gives no sign of life
    before = states(out.iterdir())
    with overtaken(new, out, step, 60), pytest.raises(lazyload.CheckpointError):
        lazyload.convert(new, out, force=True)
    assert states(out.glob("[!.]*")) == before
    assert_same(load(out, world_size=1), whole_glm())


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


@pytest.mark.parametrize("has_locks", [True, False])
def test_ctrl_c_ends_the_wait_for_another_process(out, new, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", no_locks)
    with WorkFolder(out / ".lazyload-unfinished").mutex(), interrupted_elsewhere():
        lazyload.convert(new, out, force=True)
    assert_same(load(out, world_size=1), whole_glm())
