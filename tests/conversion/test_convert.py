"""What convert writes, and that it loses nothing."""

import errno
import json
import os
import shutil
import signal
import zlib

import pytest
import torch
from ranks import free_port
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    assert_same,
    flip_byte_of,
    glm_quantized,
    glm_rank,
    in_tmpfs,
    load,
    python,
    random,
    raw_bytes,
    refused,
    save,
    save_glm,
    shard_path,
    states,
    torch_load,
    whole_glm,
)

import lazyload
from lazyload import CheckpointError, Replicate, Split

FORMATS = ["safetensors", "pt"]


@pytest.fixture
def source(tmp_path):
    return save_glm(tmp_path / "in", whole_glm(), 4, config={"model_parallel_size": 4, "x": 1})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bits", [0, 4])
def test_other_readers_open_the_output(source, out, format, bits):
    before = files_in(source)
    paths = lazyload.convert(
        source, out, format=format, world_size=2, quantize=(bits and "int4") or None
    )
    for rank, path in enumerate(paths):
        expected = glm_rank(whole_glm(), rank, 2)
        written = torch_load(path)["module"] if format == "pt" else load_file(path)
        assert_same(written, glm_quantized(expected, bits) if bits else expected)
    assert json.loads((out / "model_config.json").read_text()) == {"model_parallel_size": 2, "x": 1}
    assert files_in(source) == before
    if format == "pt":
        assert ((out / "latest").read_text(), paths[1]) == ("49300", shard_path(out, 1))


@pytest.mark.skipif(torch.__version__ < "2.1", reason="this torch can't map files")
def test_torch_maps_the_output_with_weights_only(source, out):
    (path,) = lazyload.convert(source, out, format="pt", world_size=1)
    assert_same(torch.load(path, mmap=True, weights_only=True)["module"], whole_glm())


@pytest.mark.parametrize("format", FORMATS)
def test_tied_weights_are_written_under_each_name(tmp_path, out, format):
    table = random(9, 4)
    weights = {"table": table, "steps": torch.tensor(3), "empty": random(0, 2), "head": table}
    (path,) = lazyload.convert(save(weights, tmp_path / "a.pt"), out, format=format)
    assert_same(torch_load(path)["module"] if format == "pt" else load_file(path), weights)
    loaded = load(out)
    assert list(loaded) == list(weights)
    assert loaded["head"] is loaded["table"]


def test_the_metadata_says_what_a_file_is(source, out):
    path = lazyload.convert(source, out, world_size=2, quantize="int8")[1]
    with safe_open(path, "pt") as file:
        stamp, name = json.loads(file.metadata()["lazyload"]), "transformer.final_layernorm.bias"
    assert [stamp[key] for key in ("version", "rank", "world_size", "quantize")] == [
        1,
        1,
        2,
        "int8",
    ]
    crc = zlib.crc32(raw_bytes(whole_glm()[name]))
    assert stamp["tensors"][name] == {"crc32": f"{crc:08x}", "rule": {"kind": "replicate"}}
    flip_byte_of(path, whole_glm()[name])
    with refused(name, "CRC"):
        load(out, 1)


def test_a_later_format_asks_for_an_upgrade(source, out):
    (path,) = lazyload.convert(source, out, world_size=1)
    path.write_bytes(path.read_bytes().replace(b'version\\":1', b'version\\":2'))
    with refused("format 2", "Upgrade lazyload"):
        load(out)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", ["missing", "renamed", "different conversions"])
def test_a_lost_swapped_or_foreign_rank_is_noticed(source, out, tmp_path, format, fault):
    first, *_, last = lazyload.convert(source, out, format=format)
    foreign = lazyload.convert(source, tmp_path / "other", format=format, dtype="bfloat16")[-1]
    last.unlink()
    if fault != "missing":
        shutil.copy(first if fault == "renamed" else foreign, last)
    with refused(fault):
        load(out, world_size=1)


def test_max_shard_size_writes_an_index(source, out):
    paths = lazyload.convert(source, out, world_size=1, max_shard_size="10KB")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    parts = {path.name: load_file(path) for path in paths}
    assert index["weight_map"] == {name: file for file, part in parts.items() for name in part}
    assert all(sum(2 * t.numel() for t in part.values()) <= 10_000 for part in parts.values())
    assert_same(load(out, 1, world_size=2), glm_rank(whole_glm(), 1, 2))


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_an_existing_destination_needs_force(source, tmp_path, name):
    out = tmp_path / name
    lazyload.convert(source, out, world_size=1)
    for dtype in (None, "float32"):
        with refused("already exists", "--force"):
            lazyload.convert(source, out, world_size=1, dtype=dtype)
    lazyload.convert(source, out, world_size=1, dtype="float32", force=True)
    assert_same(load(out), {name: t.float() for name, t in whole_glm().items()})
    assert sorted(os.listdir(tmp_path)) == ["in", name]


@pytest.mark.parametrize("before", FORMATS)
@pytest.mark.parametrize("after", FORMATS)
def test_force_removes_the_old_checkpoint_and_nothing_else(source, out, tmp_path, before, after):
    lazyload.convert(source, out, format=before)
    (out / "notes.txt").write_text("mine")
    for folder in (out, tmp_path / "fresh"):
        lazyload.convert(source, folder, format=after, world_size=2, force=True)
    assert files_in(out) == {**files_in(tmp_path / "fresh"), "notes.txt": b"mine"}


def test_force_writes_a_damaged_output_again(source, out):
    (path,) = lazyload.convert(source, out, world_size=1)
    flip_byte_of(path, whole_glm()["transformer.word_embeddings.weight"])
    lazyload.convert(source, out, world_size=1, force=True)
    assert_same(load(out), whole_glm())


def test_a_failed_replacement_keeps_the_old_checkpoint(source, out):
    lazyload.convert(source, out, world_size=1)
    name = "transformer.word_embeddings.weight"
    flip_byte_of(shard_path(source, 3), glm_rank(whole_glm(), 3, 4)[name])
    with refused(name, "CRC"):
        lazyload.convert(source, out, force=True)
    assert_same(load(out), whole_glm())


def test_the_source_is_never_the_destination(source, out, tmp_path):
    (path,) = lazyload.convert(source, out, world_size=1)
    (tmp_path / "link").symlink_to(source)
    pairs = [(source, tmp_path / "link"), (source / "49300", source), (path, path), (path, out)]
    for pair in pairs:
        with refused("source, which is never written"):
            lazyload.convert(*pair, world_size=1, force=True)


def test_the_callers_rules_travel_along(tmp_path, out):
    weights = {"up": random(8, 3), "norm": random(3)}
    rules = {"up": Split(0, parts=(1, 1)), "*": Replicate()}
    lazyload.convert(save(weights, tmp_path / "a.pt"), out, rules=rules)
    assert torch.equal(load(out, 0, world_size=2)["up"], weights["up"][[0, 1, 4, 5]])


KILLED = """
import os, sys, lazyload
left = int(sys.argv[4])
def step(event, _=None):  # a hook, since pathlib before 3.11 keeps its own os.unlink and os.rmdir
    global left
    left -= event in ("os.fsync", "os.rename", "os.remove", "os.rmdir")
    if left < 0:
        left = 0
        os.kill(os.getpid(), 9)
sys.addaudithook(step)
os.fsync = lambda fd, sync=os.fsync: step("os.fsync") or sync(fd)
lazyload.convert(sys.argv[1], sys.argv[2], format=sys.argv[3], world_size=2, force=True)
"""


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_every_step_and_then_the_same_command(source, out, tmp_path, format, replacing):
    lazyload.convert(source, tmp_path / "fresh", format=format, world_size=2)
    old_source = save_glm(tmp_path / "old", whole_glm(seed=1), 2)
    for step in range(199):
        shutil.rmtree(out, ignore_errors=True)
        if replacing:
            lazyload.convert(old_source, out, format=format)
        status = python("-c", KILLED, source, out, format, step, check=False).returncode
        if status == 0:
            break
        assert status == -signal.SIGKILL
        try:
            ranks = [load(out, rank, verify=False) for rank in range(2)]
        except CheckpointError:
            assert not replacing
            ranks = []
        name = "transformer.final_layernorm.bias"
        seed = int(
            replacing and bool(ranks) and torch.equal(ranks[0][name], whole_glm(seed=1)[name])
        )
        for rank, loaded in enumerate(ranks):
            assert_same(loaded, glm_rank(whole_glm(seed=seed), rank, 2))
        lazyload.convert(source, out, format=format, world_size=2, force=replacing)
        assert files_in(out) == files_in(tmp_path / "fresh")
        assert not list(out.glob(".*"))
    assert 15 < step < 198


def fill_disk_at_third_file(monkeypatch):
    sync, files = os.fsync, set()

    def failing(fd):
        name = os.readlink(f"/proc/self/fd/{fd}")
        if name.endswith(".part") and name not in files:
            files.add(name)
            if len(files) == 3:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(fd)

    monkeypatch.setattr(os, "fsync", failing)


def test_resuming_keeps_finished_files(source, out, monkeypatch):
    fill_disk_at_third_file(monkeypatch)
    with refused("No space left", "it resumes"):
        lazyload.convert(source, out)
    with refused("has not finished"):
        load(out, 0)
    kept = states(out.rglob("*.done"))
    assert len(kept) == 2
    assert kept < states(lazyload.convert(source, out))
    assert_same(load(out, world_size=1), whole_glm())


def test_what_the_first_releases_left_unfinished_resumes(tmp_path, out):
    """They put each file in place as soon as it was whole, unless it replaced another."""
    source = shutil.copytree(ROOT / "tests" / "format-1" / "pt", tmp_path / "in")
    for path in source.rglob("*.pt"):
        os.utime(path, (0, 0))
    paths = lazyload.convert(source, out, world_size=4)
    assert b"57527e89db58bef72af008dd7c468023" in paths[0].read_bytes()  # their fingerprint of it
    whole, kept, work = files_in(out), states(paths[:2]), out / ".lazyload-unfinished"
    work.mkdir()
    for path, name in zip(paths[1:], ("1.done", "2.c0ffee.part", "small.c0ffee")):
        path.rename(work / name)
    for name in ("2.lock", "commit.lock", "job.c0ffee.claim"):
        (work / name).touch()
    assert kept < states(lazyload.convert(source, out, world_size=4))
    assert files_in(out) == whole


def test_files_of_an_earlier_source_are_not_kept(source, out, monkeypatch):
    fill_disk_at_third_file(monkeypatch)
    with refused("No space left"):
        lazyload.convert(source, out)
    save_glm(source, whole_glm(seed=1), 4)
    with refused("--force"):
        lazyload.convert(source, out)
    lazyload.convert(source, out, force=True)
    assert_same(load(out, world_size=1), whole_glm(seed=1))


FULL_DISK = """
import os, pathlib, sys, lazyload, support
source, disk = map(pathlib.Path, sys.argv[1:])
def fill(spare):
    status = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(status.f_bavail * status.f_frsize - spare))
fill(20_000)
with support.refused("needs .* of disk space"):
    lazyload.convert(source, disk / "out")
assert os.listdir(disk) == ["filler"]
armed = []  # someone else takes the space after the check, as the first file is begun
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".lock") and armed:
        fill(armed.pop())
sys.addaudithook(hook)
for spare in range(0, 80_000, 8192):
    (disk / "filler").unlink()
    armed.append(spare)
    with support.refused("No space left"):
        lazyload.convert(source, disk / str(spare))
    with support.refused("has not finished|no checkpoint folder|does not exist"):
        support.load(disk / str(spare), 0)
    (disk / "filler").write_bytes(b"")
    lazyload.convert(source, disk / str(spare))
    support.assert_same(support.load(disk / str(spare), world_size=1), support.whole_glm())
    assert len(os.listdir(disk / str(spare))) == 5
"""


def test_a_disk_that_is_full_or_fills_up(source, out):
    out.mkdir()
    python("-c", FULL_DISK, source, out, prefix=in_tmpfs(out, "4m"))


SHARING = """
import os, sys, time, lazyload
def announce(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".part") and "w" in (arguments[1] or ""):
        sys.stdout.write(os.environ["RANK"] + "\\n")
        time.sleep(1.5)
sys.addaudithook(announce)
assert all(path.exists() for path in lazyload.convert(*sys.argv[1:]))
"""


def test_under_torchrun_the_processes_share_the_files(source, out, tmp_path):
    (tmp_path / "job.py").write_text(SHARING)
    flags = ["--nproc_per_node=2", f"--master_port={free_port()}"]
    done = python("-m", "torch.distributed.run", *flags, tmp_path / "job.py", source, out)
    assert len(done.stdout.split()) == 4
    assert set(done.stdout.split()) == {"0", "1"}
    lazyload.convert(source, tmp_path / "alone")
    assert files_in(out) == files_in(tmp_path / "alone")


def test_a_process_whose_peers_never_come_does_it_all(source, out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in ("1", "0"):  # the second comes when all is done
        monkeypatch.setenv("RANK", rank)
        lazyload.convert(source, out)
        assert_same(load(out, world_size=1), whole_glm())
        assert len(os.listdir(out)) == 5


@pytest.mark.parametrize(
    ("earlier", "key"),
    [
        ("mp_rank_00_model_states.pt", "module"),
        ("mp_rank_00/model_optim_rng.pt", "model"),
        ("latest/mp_rank_00_model_states.pt", "module"),
    ],
)
def test_force_says_when_an_earlier_checkpoint_would_still_load(out, tmp_path, earlier, key):
    weights = {"w": random(4)}
    save({key: {"w": random(4)}}, out / earlier)
    with refused("earlier checkpoint", earlier.partition("/")[0]):
        lazyload.convert(save(weights, tmp_path / "new.pt"), out, force=True)
    (out / earlier.partition("/")[0]).rename(tmp_path / "moved")
    assert_same(load(out), weights)


def test_sources_of_one_size_and_time_are_told_apart(out, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for path in (tmp_path / "base.safetensors", tmp_path / "tuned.safetensors"):
        weights = {"frozen": random(99, seed=0), "w": random(99)}
        save_file(weights, path)
        os.utime(path, (0, 0))
        lazyload.convert(path, out, force=True)
        assert_same(load(out), weights)
