"""The calls that give new tensors: their results, their options and their errors."""

import logging
import os
import signal
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import (
    IO_MODES,
    assert_same,
    flip_byte_of,
    glm_rank,
    load,
    on_progress,
    python,
    random,
    refused,
    save,
    save_glm,
    shard_path,
    whole_glm,
)

import lazyload
from benchmarks.measure import cached_bytes, set_cache


@pytest.fixture(scope="module")
def weights():
    small = {f"small.{n}": random(n, 3) for n in range(30)}
    return {"first": random(1500, 2047), **small, "last": random(2049, 1501, dtype=torch.float32)}


@pytest.fixture
def path(tmp_path, weights):
    return save(weights, tmp_path / "model.pt")


@pytest.mark.parametrize("io", IO_MODES)
@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("format", ["zip", "legacy", "safetensors"])
def test_every_way_of_reading_gives_what_was_saved(tmp_path, weights, format, warm, io):
    path = tmp_path / "no extension"
    if format == "safetensors":
        save_file(weights, str(path))
    else:
        save(weights, path, _use_new_zipfile_serialization=format == "zip")
    set_cache(path, warm)
    assert_same(load(path, io=io), weights)


def test_a_cold_load_leaves_the_page_cache_to_others(path):
    set_cache(path, warm=False)
    if cached_bytes(path):
        pytest.skip("this file system keeps its files in memory")
    load(path)
    assert cached_bytes(path) < path.stat().st_size / 20


def test_results_own_their_memory_and_outlive_the_file(tmp_path):
    flat = random(1000)
    weights = {"a": flat[:600].view(20, 30).t(), "b": flat[400:], "c": flat[400:]}
    path = save(weights, tmp_path / "flat.pt")
    loaded = load(path, io="mmap")
    path.write_bytes(b"")
    assert_same(loaded, weights)
    assert loaded["b"] is loaded["c"]
    assert loaded["a"].is_contiguous()
    assert (loaded["a"].storage_offset(), loaded["b"].storage_offset()) == (0, 0)
    loaded["a"].zero_()
    assert torch.equal(loaded["b"], weights["b"])


def test_a_root_a_tag_folder_and_one_file_agree(tmp_path, monkeypatch):
    root, expected = save_glm(tmp_path / "ckpt", whole_glm(), 4), glm_rank(whole_glm(), 3, 4)
    monkeypatch.setenv("HOME", str(tmp_path))
    for place in (root, str(root / "49300"), shard_path(root, 3), "~/ckpt", tmp_path):
        assert_same(load(place, 3), expected)
    assert_same(load(shard_path(root, 3)), expected)
    with refused("mp_rank_03", "rank 2 is out of range"):
        load(shard_path(root, 3), 2)


def test_errors_name_the_file_and_the_cause(tmp_path, path, weights):
    root = save_glm(tmp_path / "ckpt", whole_glm(), 4)
    with refused("nowhere.pt does not exist"):
        load(tmp_path / "nowhere.pt")
    for rank in (4, -1):
        with refused("49300", f"rank {rank} is out of range for 4 ranks"):
            load(root, rank)
    with refused("4 ranks", "Pass rank"):
        load(root)
    os.truncate(shard_path(root, 1), 9000)
    with refused("mp_rank_01_model_states.pt is cut off"):
        load(root, 1)


@pytest.mark.parametrize("io", IO_MODES)
@pytest.mark.parametrize("name", ["first", "small.9", "last"])
def test_a_flipped_byte_is_named_unless_verify_is_off(path, weights, name, io):
    flip_byte_of(path, weights[name])
    for options in ({}, {"dtype": "float64"}):
        with refused(f"model.pt is damaged: the data of {name} fails its CRC"):
            load(path, io=io, **options)
    assert not torch.equal(load(path, io=io, verify=False)[name], weights[name])


def test_a_flat_storage_is_checked_across_its_gaps(tmp_path):
    flat = random(100_000)
    path = save({"a": flat[:49_000], "b": flat[51_000:]}, tmp_path / "flat.pt")
    flip_byte_of(path, flat[60_000:60_100])
    with refused("a, b", "CRC"):
        load(path)


def test_bytes_left_unchecked_are_logged(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "lazyload"):
        load(save({"a": random(4096)[:512]}, tmp_path / "part.pt"))
    assert "1.0 KiB are unchecked" in caplog.text


def test_iterating_never_yields_a_damaged_tensor(path, weights):
    assert_same(dict(lazyload.iter_tensors(path, device="cpu")), weights)
    flip_byte_of(path, weights["last"])
    names = []
    with refused("data of last fails its CRC"):
        names.extend(name for name, _ in lazyload.iter_tensors(path, device="cpu"))
    assert names == list(weights)[:-1]


def test_iterating_refuses_at_the_call(tmp_path):
    with refused("does not exist"):
        lazyload.iter_tensors(tmp_path / "nowhere")


@pytest.mark.parametrize("io", IO_MODES)
@pytest.mark.parametrize("keep", [0, 1 << 22, -100_000])
def test_a_file_that_shrinks_in_mid_load_raises(path, io, keep, monkeypatch):
    nbytes = keep % path.stat().st_size
    on_progress(monkeypatch, lambda: os.truncate(path, nbytes))
    with refused("model.pt was truncated"):
        load(path, io=io, dtype="float64", verify=False)  # a cast reads block by block


def test_a_file_that_is_rewritten_in_mid_load_raises(path, weights):
    tensors = lazyload.iter_tensors(path, device="cpu", verify=False)
    next(tensors)
    flip_byte_of(path, weights["last"])
    os.utime(path, (1, 1))
    with refused("model.pt changed while it was being read"):
        list(tensors)


def test_a_bus_error_elsewhere_reaches_the_earlier_handler(path, monkeypatch):
    heard = []
    earlier = signal.signal(signal.SIGBUS, lambda *_: heard.append(True))
    with monkeypatch.context() as patch:
        on_progress(patch, lambda: os.kill(os.getpid(), signal.SIGBUS))
        load(path, io="mmap")
    signal.signal(signal.SIGBUS, earlier)
    assert heard


def test_ctrl_c_stops_a_load_and_leaves_nothing_behind(path, weights, monkeypatch):
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    load(path)
    before = held()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        on_progress(patch, lambda: os.kill(os.getpid(), signal.SIGINT))
        load(path)
    assert held() == before
    assert_same(load(path), weights)


def test_threads_may_load_at_once(path, weights):
    results = []
    threads = [threading.Thread(target=lambda: results.append(load(path))) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == 4
    for loaded in results:
        assert_same(loaded, weights)


def test_a_patched_torch_empty_does_not_choose_the_destination(path, weights, monkeypatch):
    """As under DeepSpeed's zero.Init and accelerate's init_empty_weights."""
    empty = torch.empty
    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda *a, **k: empty(*a, **{**k, "device": "meta"}))
        loaded = load(path)
    assert_same(loaded, weights)


def test_dtype_casts_floats_only(tmp_path):
    weights = {"w": random(9, dtype=torch.bfloat16), "steps": torch.arange(5)}
    weights["mask"] = torch.tensor([0.0, -float("inf"), float("inf")])
    loaded = load(save(weights, tmp_path / "a.pt"), dtype=torch.float16)
    assert_same(loaded, {**weights, "w": weights["w"].half(), "mask": weights["mask"].half()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("other", [0.0, float("nan"), float("inf")])
def test_a_cast_that_overflows_is_refused(tmp_path, dtype, other):
    path = save({"w": torch.tensor([other, -70_000.0], dtype=dtype)}, tmp_path / "a.pt")
    with refused("'w' would overflow float16"):
        load(path, dtype="float16")


def test_a_value_that_rounds_down_to_the_largest_is_no_overflow(tmp_path):
    path = save({"w": torch.tensor([65_519.0])}, tmp_path / "a.pt")
    assert load(path, dtype="float16")["w"].item() == 65_504


def test_key_chooses_and_what_is_passed_over_is_told(tmp_path, caplog):
    a, b = random(3), random(4)
    payload = {"model": {"w": a}, "ema": {"inner": {"w": b}}, "epoch": 7}
    path = save(payload, tmp_path / "a.pt")
    assert_same(load(path), {"w": a})
    assert "passed over the tensors under ema (1)" in caplog.text
    checkpoint = lazyload.open_checkpoint(path)
    assert (checkpoint.passed_over, checkpoint.metadata["epoch"]) == ({"ema": 1}, 7)
    assert_same(load(path, key="ema.inner"), {"w": b})
    assert_same(load(path, key=""), {"model.w": a, "ema.inner.w": b})
    with refused("no key 'emma'", "model, ema"):
        load(path, key="emma")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"io": "fast"}, "io must be one of auto, mmap, pread, direct, not 'fast'"),
        ({"quantize": "int3"}, "quantize must be one of int8, int4, not 'int3'"),
        ({"dtype": torch.int8}, "dtype must be float16, .* not torch.int8"),
        ({"world_size": 0}, "world_size must be from 1 to"),
        ({"rank": "0"}, "rank must be an integer, not '0'"),
        ({"device": "meta"}, "The meta device holds no values"),
        ({"device": "cuda:99"}, "device cuda:99 is not available"),
        ({"concurrency": 0}, "concurrency must be at least 1"),
        ({"timeout": 0}, "timeout must be a positive number"),
        ({"rules": {"*": 0}}, "rules maps glob patterns to"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_a_wrong_argument_is_named(path, options, complaint):
    with pytest.raises(ValueError, match=f"^{complaint}"):
        load(path, **options)


def test_progress_is_plain_lines_without_a_terminal(path, capsys):
    load(path)
    assert capsys.readouterr().err == ""
    load(path, progress=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("lazyload: loading: 100%, 17.6MB of 17.6MB")


def test_describing_and_converting_import_no_torch(tmp_path):
    script = """import sys, lazyload
checkpoint = lazyload.open_checkpoint(sys.argv[1])
info = checkpoint.tensors(3)["transformer.word_embeddings.weight"]
print(checkpoint.world_size, info.dtype, info.shape, info.nbytes)
lazyload.convert(sys.argv[1], sys.argv[2], world_size=2)
print("torch" in sys.modules)"""
    done = python("-c", script, save_glm(tmp_path / "in", whole_glm(), 4), tmp_path / "out")
    assert done.stdout == "4 float16 (12, 32) 768\nFalse\n"


def test_an_option_that_a_call_lacks_is_a_type_error():
    with pytest.raises(
        TypeError, match=r"iter_tensors.. got an unexpected keyword argument 'group'"
    ):
        lazyload.iter_tensors("model.pt", group=None)
