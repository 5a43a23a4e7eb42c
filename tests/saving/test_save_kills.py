"""Whenever a save ends, the earlier result or the new one is whole."""

import errno
import os
import random
import signal
import sys
import time

import pytest
import torch
from ranks import CONTEXT
from safetensors.torch import load_file
from support import in_tmpfs, load, python

import lazyload
from lazyload.conversion.transaction import Transaction

NAMES = [f"w{number}" for number in range(4)]


def save_version(path, version, length=1000):
    """Folders differ in their number of files too."""
    state = {name: torch.full((length,), version) for name in NAMES}
    limit = None if path.suffix else 8 * length * (1, 4, 2)[version % 3]
    lazyload.save(state, path, force=True, max_shard_size=limit)


def version_at(path):
    tensors = load(path)
    if not path.suffix:  # as transformers finds the files
        files = [path / "model.safetensors"]
        files = files if files[0].is_file() else filter(os.path.isfile, path.glob("model-*"))
        tensors.update((f"their {k}", t) for file in files for k, t in load_file(file).items())
    assert len(tensors) == len(NAMES) * (1 if path.suffix else 2)
    (version,) = torch.cat(list(tensors.values())).unique().tolist()
    return version


def assert_no_remains(path):
    assert not [each for each in path.parent.rglob("*") if each.name[0] == "." or each.is_symlink()]


def killed_at_step(path, version, steps):
    def step(event, _):
        nonlocal steps
        steps -= event in ("os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink")
        if steps < 0:
            steps = 0
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(step)
    save_version(path, version)


def started(function, *arguments):
    process = CONTEXT.Process(target=function, args=arguments)
    process.start()
    return process


@pytest.mark.parametrize(
    "name, old", [("a.pt", 0), ("folder", 0), pytest.param("folder", 1, marks=pytest.mark.slow)]
)
def test_a_kill_at_every_step_of_the_commit(tmp_path, name, old):
    path, seen = tmp_path / name, set()
    for steps in range(200):
        save_version(path, old)
        assert_no_remains(path)
        process = started(killed_at_step, path, old + 1, steps)
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        seen.add(version_at(path))
    assert (seen, version_at(path)) == ({old, old + 1}, old + 1)


def save_for_ever(path, version, pipe):
    while True:
        version += 1
        save_version(path, version, 200_000)
        pipe.send(version)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_fifty_kills_at_random_moments(tmp_path, name):
    path, moments, version = tmp_path / name, random.Random(0), 0
    for _ in range(50):
        ours, theirs = CONTEXT.Pipe()
        process = started(save_for_ever, path, version, theirs)
        done = ours.recv()
        time.sleep(moments.random() / 10)
        process.kill()
        process.join()
        while ours.poll():
            done = ours.recv()
        version = version_at(path)
        assert version in (done, done + 1)
    save_version(path, 0)
    assert_no_remains(path)


def test_a_file_system_without_links(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse)
    for version in range(3):
        save_version(tmp_path / "folder", version)
        assert version_at(tmp_path / "folder") == version
    assert_no_remains(tmp_path / "folder")


@pytest.mark.parametrize("name", ["a.pt", "folder"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_commit_that_fails_gives_the_space_back(tmp_path, monkeypatch, name, error):
    def fail(source, target):
        if not str(target).endswith(".done"):
            monkeypatch.undo()
            raise error
        os.rename(source, target)

    save_version(tmp_path / name, 0)
    monkeypatch.setattr(os, "replace", fail)
    if name == "folder":  # the index is written last, when the weights are finished
        monkeypatch.setattr(Transaction, "_copy", lambda *_: fail(None, ""))
    with pytest.raises((lazyload.CheckpointError, KeyboardInterrupt)):
        save_version(tmp_path / name, 2)
    assert version_at(tmp_path / name) == 0
    assert_no_remains(tmp_path / name)


FULL = """
import os, sys, torch, lazyload
path = os.path.join(sys.argv[1], "a.pt")
lazyload.save({"w": torch.ones(200_000)}, path)
try:
    lazyload.save({"w": torch.zeros(200_000)}, path)
except lazyload.CheckpointError as error:
    print(error, os.listdir(sys.argv[1]), torch.load(path)["w"].sum())
"""


def test_a_full_disk(tmp_path):
    printed = python("-c", FULL, tmp_path, prefix=in_tmpfs(tmp_path, "1m")).stdout
    assert "of disk space" in printed
    assert "['a.pt'] tensor(200000.)" in printed
