"""Files that must be refused, each with its cause."""

import gzip
import json
import os
import pickle
import zipfile

import pytest
import torch
from support import assert_same, cli, load, python, random, refused, rezip, save, save_shards

from lazyload.core import limits

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 32212254720\n"


@pytest.fixture
def good(tmp_path):
    return save({"a": random(50), "b": random(60)}, tmp_path / "good.pt")


def with_pickle(good, data, compression=zipfile.ZIP_STORED):
    def change(name, old):
        return data if name == "data.pkl" else old

    return rezip(good, good.with_name("bad.pt"), change, compression)


def safetensors_file(path, header, nbytes):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + bytes(nbytes))
    return path


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        (b"", ["empty"]),
        (bytes(100_000), ["zeros"]),
        (LFS, ["Git LFS pointer", "30.00 GiB", "git lfs pull"]),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in", ["web page"]),
        (b'{"error": "Invalid username or password."}', ["JSON text"]),
        (gzip.compress(b"anything", mtime=0), ["gzip", "gunzip"]),
        (b"GGUF\x03\x00\x00\x00" + bytes(50), ["GGUF"]),
        (b"\x89HDF\r\n\x1a\n" + bytes(50), ["HDF5"]),
        (b"\x08\x07\x12\x07pytorch" + bytes(50), ["ONNX"]),
        (pickle.dumps({"a": [1.0] * 9}), ["plain pickle"]),
        (b"\x1b]0;title\x07 and more text", [r"starts with b'\\x1b"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, content, phrases):
    (tmp_path / "model.pt").write_bytes(content)
    with refused("model.pt", *phrases):
        load(tmp_path / "model.pt")


@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere_is_cut_off(tmp_path, format):
    path = tmp_path / "model.pt"
    if format == "safetensors":
        safetensors_file(path, {"w": {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}}, 9)
    else:
        save({"w": random(9)}, path, _use_new_zipfile_serialization=format == "zip")
    for nbytes in reversed(range(1, path.stat().st_size)):
        os.truncate(path, nbytes)
        with refused("model.pt is cut off"):
            load(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("data", "cause"), [(None, "missing"), (b"12", "too small")])
def test_a_lost_or_short_record(good, data, cause):
    bad = rezip(good, good.with_name("bad.pt"), lambda name, old: data if name == "data/1" else old)
    with refused("bad.pt", f"'b' .* data/1.* is {cause}"):
        load(bad)


def test_a_view_outside_its_storage(good):
    with zipfile.ZipFile(good) as archive:
        data = archive.read(archive.namelist()[0])
    with refused("bad.pt", "'b' reaches outside its storage"):
        load(with_pickle(good, data.replace(b"K<\x85", b"K=\x85")))


def test_overlapping_offsets(tmp_path):
    entry = {"dtype": "U8", "shape": [8]}
    header = {"a": {**entry, "data_offsets": [0, 8]}, "b": {**entry, "data_offsets": [4, 12]}}
    with refused("'b' overlap"):
        load(safetensors_file(tmp_path / "a.safetensors", header, 12))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["meta", "sparse", "torch-quantized"])
def test_tensors_without_plain_values_matter_only_among_the_weights(tmp_path, kind):
    odd = {
        "meta": lambda: torch.empty(3, device="meta"),
        "sparse": lambda: torch.eye(3).to_sparse(),
        "torch-quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
    }[kind]()
    weights = {"w": random(2)}
    path = save({"model": weights, "optimizer": {"odd": odd}}, tmp_path / "a.pt")
    assert_same(load(path), weights)
    with refused("a.pt", f"'optimizer.odd' is a {kind}"):
        load(path, key="")


def test_no_tensors(tmp_path):
    with refused("args.pt holds no tensors", "epoch"):
        load(save({"epoch": 3}, tmp_path / "args.pt"))


def test_a_gap_in_the_ranks(tmp_path):
    save_shards(tmp_path, [{"w": random(2)}] * 3)
    (tmp_path / "49300" / "mp_rank_01_model_states.pt").unlink()
    with refused("missing mp_rank_01_model_states.pt"):
        load(tmp_path, 0)


@pytest.mark.parametrize("tag", ["500", "../elsewhere", "/tmp"])
def test_a_latest_that_leads_nowhere_or_outside(tmp_path, tag):
    root = save_shards(tmp_path / "ckpt", [{"w": random(2)}])
    save_shards(tmp_path, [{"w": random(2)}], tag="elsewhere")
    (root / "latest").write_text(tag)
    with refused("latest names the folder", "49300"):
        load(root)


def test_no_permission(good):
    good.chmod(0)
    drop = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    done = cli("inspect", good, prefix=drop, check=False)
    assert done.returncode == 1
    assert "good.pt can't be read: Permission denied" in done.stderr


def test_a_pipe_is_refused_and_not_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe.pt")
    with refused("pipe.pt is not a regular file"):
        load(tmp_path / "pipe.pt")


def doubled(leaf, levels):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf


def nested(leaf, levels):
    for _ in range(levels):
        leaf = {"k": leaf}
    return leaf


BOMBS = {
    "a huge memo index": lambda good: with_pickle(good, b"\x80\x02Nr\xff\xff\xff\x0a."),
    "a deep tuple as a key": lambda good: with_pickle(
        good, b"\x80\x02})" + b"\x85" * 10**6 + b"Ns."
    ),
    "a doubling tuple as a key": lambda good: with_pickle(
        good, b"\x80\x02})" + b"2\x86" * 90 + b"Ns."
    ),
    "deep dicts": lambda good: save(nested(random(1), limits.MAX_NESTING + 5), good),
    "shared references": lambda good: save(doubled(random(1), 60), good),
    "a stride of 0": lambda good: save({"w": random(1).expand(1 << 20, 1 << 20)}, good),
    "an index that inflates": lambda good: with_pickle(
        good, b"\x80\x02" + b"N0" * (limits.MAX_INDEX_BYTES // 2), zipfile.ZIP_DEFLATED
    ),
    "too many objects": lambda good: with_pickle(
        good, b"\x80\x02(" + b"}" * (limits.MAX_OBJECTS + 9) + b"l.", zipfile.ZIP_DEFLATED
    ),
}


@pytest.mark.parametrize("bomb", BOMBS)
def test_a_file_past_a_limit_is_refused_within_a_gib(good, bomb):
    script = """import resource, sys, lazyload
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
try:
    lazyload.open_checkpoint(sys.argv[1]).tensors()
except lazyload.CheckpointError as error:
    print(error)"""
    assert "below this limit" in python("-c", script, BOMBS[bomb](good)).stdout


def test_an_extension_opcode(good):
    with refused("extension opcode"):
        load(with_pickle(good, b"\x80\x02\x82\x01."))
