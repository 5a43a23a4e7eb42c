"""Saving over a file that tensors still refer to. A fault here may be a SIGBUS."""

import os
import shutil
import stat
import threading

import numpy
import pytest
import safetensors.torch
import torch
from payloads import ballast, is_unread
from support import cli, python, save

import lazyload


def through_open(path, other):
    with open(path, "wb") as file:
        file.write(other.read_bytes())


def in_place(path, other):
    with open(path, "r+b") as file:
        file.write(other.read_bytes())
        file.truncate()


def through_os(path, other):
    fd = os.open(path, os.O_WRONLY | os.O_TRUNC)
    os.write(fd, other.read_bytes())
    os.close(fd)


def after_truncate(path, other):
    os.truncate(path, 0)
    through_open(path, other)


def after_removal(path, other):
    path.unlink()
    shutil.copy(other, path)


WRITERS = {
    "torch.save": lambda path, _: torch.save({"w": ballast(1)}, path),
    "legacy": lambda path, _: torch.save(
        {"w": ballast(1)}, str(path), _use_new_zipfile_serialization=False
    ),
    "save_file": lambda path, _: safetensors.torch.save_file({"w": ballast(1)}, str(path)),
    "copyfile": lambda path, other: shutil.copyfile(other, path),
    "pathlib": lambda path, other: path.write_bytes(other.read_bytes()),
    "numpy": lambda path, other: numpy.fromfile(other, "u1").tofile(str(path)),
    "rename": lambda path, other: other.replace(path),
    **{f.__name__: f for f in (through_open, in_place, through_os, after_truncate, after_removal)},
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("saver", [torch.save, safetensors.torch.save_file])
def test_the_tensors_keep_their_values_and_the_path_gets_the_new(saver, writer, tmp_path):
    path, other = tmp_path / "model", save({"w": ballast(1)}, tmp_path / "other")
    saver({"w": ballast(0)}, str(path))
    with lazyload.patch():
        patched = (torch.load if saver is torch.save else safetensors.torch.load_file)(path)
    loaded = lazyload.load(path)
    WRITERS[writer](path, other)
    for old in (patched["w"], loaded["w"]):
        assert is_unread(old)
        assert torch.equal(old, ballast(0))
    assert torch.equal(lazyload.load(path)["w"], ballast(1))
    assert set(os.listdir(tmp_path)) <= {"model", "other"}


def test_an_edited_checkpoint_is_saved_over_itself_as_torch_would(tmp_path):
    paths = [save({"w": ballast(), "b": torch.ones(2)}, tmp_path / n / "é.pt") for n in "ab"]
    for path, load in zip(paths, (lazyload.load, torch.load)):
        state = load(path)
        state["b"] += 1
        torch.save(state, path)
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_failed_save_leaves_the_file(tmp_path):
    path = save({"w": ballast()}, tmp_path / "model.pt")
    state = lazyload.load(path)
    with pytest.raises(TypeError, match="pickle"):
        torch.save({**state, "lock": threading.Lock()}, path)
    assert torch.equal(torch.load(path)["w"], ballast())
    assert os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize("writer", ["torch.save", "pathlib"])
def test_a_link_and_the_mode_stay(writer, tmp_path):
    path, other = (save({"w": ballast(n)}, tmp_path / f"{n}.pt") for n in range(2))
    path.chmod(0o640)
    (tmp_path / "latest").symlink_to(path)
    old = lazyload.load(tmp_path / "latest")
    WRITERS[writer](tmp_path / "latest", other)
    assert (tmp_path / "latest").is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert torch.equal(torch.load(path)["w"], ballast(1))
    assert torch.equal(old["w"], ballast(0))


def test_an_open_that_keeps_the_contents_still_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save({"w": ballast()}, tmp_path / "model.pt")
    data = path.read_bytes()
    (tmp_path / "inner").mkdir()
    inner, old = os.open("inner", os.O_RDONLY), lazyload.load(path)
    with pytest.raises(FileExistsError):
        open(path, "x")  # noqa: SIM115
    os.close(os.open("model.pt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=inner))
    os.close(inner)
    newer = lazyload.load(path)
    with open(path, "ab") as file:
        file.write(b"more")
    assert path.read_bytes() == data + b"more"
    assert torch.equal(old["w"], ballast()) and torch.equal(newer["w"], ballast())


def test_a_file_that_is_open_for_writing_is_read_at_once(tmp_path):
    with open(tmp_path / "model.pt", "wb") as file, lazyload.patch():
        torch.save(ballast(), file)
        loaded = torch.load(file.name)
        file.truncate(0)
    assert torch.equal(loaded, ballast())


def test_a_file_that_the_program_has_open_is_still_written_in_place(tmp_path):
    lazyload.load(save(ballast(), tmp_path / "model.pt"))
    (tmp_path / "model.pt").unlink()  # the next file may get its inode
    with open(tmp_path / "model.pt", "w+b") as file, lazyload.patch():
        for seed in range(2):
            torch.save(ballast(seed), file.name)
        assert torch.equal(torch.load(file), ballast(1))


def test_another_rank_may_save_over_the_file(tmp_path):
    path = save({"w": ballast()}, tmp_path / "model.pt")
    old = lazyload.load(path)
    (tmp_path / "rank.py").write_text("import sys, torch; torch.save(1, sys.argv[1])")
    cli("run", tmp_path / "rank.py", path)
    assert torch.load(path) == 1
    assert torch.equal(old["w"], ballast())


def test_a_file_that_cannot_be_replaced_is_left_whole(tmp_path):
    path = save({"w": ballast()}, tmp_path / "model.pt")
    script = "import sys, lazyload, torch; torch.save(lazyload.load(sys.argv[1]), sys.argv[1])"
    mounted = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" "$0" && exec "$@"', path]
    if python("-c", "", prefix=mounted, check=False).returncode:
        pytest.skip("this machine allows no private mounts")
    done = python("-c", script, path, prefix=mounted, check=False)
    assert "It is unchanged. Save under another name." in done.stderr
    assert torch.equal(torch.load(path)["w"], ballast())
