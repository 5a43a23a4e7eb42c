"""`load`, and torch.load under `patch`, against torch.load itself."""

import gc
import gzip
import io
import logging
import os
import pickle
import resource
import types
import zipfile

import payloads
import pytest
import torch
from payloads import HAS_WEIGHTS_ONLY, SAFE, TRUSTING, assert_alike, ballast, is_lazy, is_unread
from safetensors.torch import load_file, save_file
from support import (
    assert_same,
    bytes_read,
    flip_byte_of,
    needs_lazy_tensors,
    refused,
    rezip,
    save,
    save_glm,
    whole_glm,
)

import lazyload
from lazyload import lazy

FORMATS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}


def patched_load(*args, **kwargs):
    with lazyload.patch():
        return torch.load(*args, **kwargs)


def trusting_load(file, map_location=None):
    return lazyload.load(file, map_location, weights_only=False)


@pytest.fixture(params=[lazyload.load, patched_load], ids=["load", "patch"])
def load(request):
    return request.param


@pytest.fixture
def path(tmp_path):
    return save({"model": {"weight": ballast(), "bias": torch.rand(3)}}, tmp_path / "model.pt")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("make", SAFE)
def test_the_result_is_torchs(load, make, form, tmp_path):
    path = save([ballast(), make()], tmp_path / "a.pt", **FORMATS[form])
    loaded = load(path)
    assert is_unread(loaded[0]) or (form == "legacy" and not lazy.is_supported())
    assert_alike(loaded, torch.load(path))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("protocol", [2, 4])
def test_a_trusted_file_gives_its_real_objects(form, protocol, tmp_path):
    payload = [ballast(), payloads.objects()]
    if form == "legacy":  # whose storages are still empty in `__setstate__`
        del payload[1]["doubling"]
    path = save(payload, tmp_path / "a.pt", pickle_protocol=protocol, **FORMATS[form])
    for loaded in (trusting_load(path), patched_load(path, **TRUSTING)):
        assert is_unread(loaded[0]) or (form == "legacy" and not lazy.is_supported())
        assert_alike(loaded, torch.load(path, **TRUSTING))


@needs_lazy_tensors
@pytest.mark.parametrize("make", [payloads.views, payloads.parameters])
def test_views_and_parameters_are_lazy_too(make, tmp_path):
    loaded = lazyload.load(save(make(), tmp_path / "a.pt"))
    tensors = loaded.values() if isinstance(loaded, dict) else loaded
    assert all(is_lazy(tensor) or tensor.is_meta for tensor in tensors)


@needs_lazy_tensors
def test_loading_reads_no_tensor(load, path):
    load(path)  # imports
    before = bytes_read()
    load(path)
    assert bytes_read() - before < 100_000


@pytest.mark.parametrize("payload", [{"step": 3}, [], None, "text", torch.ones(2)])
def test_a_file_need_hold_no_dict_of_tensors(payload, tmp_path):
    assert_alike(lazyload.load(save(payload, tmp_path / "a.pt")), payload)


def test_a_saved_random_state_can_be_set(load, tmp_path):
    path = save([ballast(), torch.get_rng_state()], tmp_path / "a.pt")
    expected = torch.rand(3)
    torch.set_rng_state(load(path)[1])
    assert torch.equal(torch.rand(3), expected)


def test_hooks_on_a_loaded_parameter_run(load, tmp_path):
    _, weight = load(save([ballast(), torch.nn.Parameter(torch.ones(2))], tmp_path / "a.pt"))
    weight.register_hook(lambda gradient: 3 * gradient)
    weight.sum().backward()
    assert weight.grad.tolist() == [3, 3]


def from_a_gpu(path, target):
    def retag(name, data):
        tag = b"X\x03\0\0\0cpu"
        return data.replace(tag, b"X\x06\0\0\0cuda:1") if name == "data.pkl" else data

    return rezip(path, target, retag)


@pytest.mark.parametrize(
    "location",
    [
        "cpu",
        torch.device("cpu"),
        {"cuda:1": "cpu"},
        lambda storage, _: storage,
        lambda s, _: s.cpu(),
    ],
    ids=["text", "device", "dict", "function", "method"],
)
def test_each_form_of_map_location(load, location, path, tmp_path):
    path = from_a_gpu(path, tmp_path / "gpu.pt")
    loaded = load(path, location)
    assert is_lazy(loaded["model"]["weight"]) == lazy.is_supported()
    assert_alike(loaded, torch.load(path, location))


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="needs a missing GPU")
@pytest.mark.parametrize("location", [None, "cuda:1", {"cuda:0": "cpu"}, lambda *_: None, "disk"])
def test_a_missing_device_gives_torchs_error(load, location, path, tmp_path):
    path = from_a_gpu(path, tmp_path / "gpu.pt")
    with pytest.raises(RuntimeError) as theirs:
        torch.load(path, location)
    with pytest.raises(RuntimeError) as ours:
        load(path, location)
    assert str(ours.value) == str(theirs.value)


@needs_lazy_tensors
@pytest.mark.parametrize("form", FORMATS)
def test_the_meta_device_gives_shapes(load, form, tmp_path):
    path = save({"weight": ballast().t()}, tmp_path / "a.pt", **FORMATS[form])
    weight = load(path, "meta")["weight"]
    assert (weight.is_meta, weight.shape, weight.stride()) == (True, (1000, 1100), (1, 1000))


def set_first_byte(storage, _):
    storage[0] = 77
    return storage


@pytest.mark.parametrize(
    "function",
    [
        lambda storage, _: storage.clone(),
        lambda storage, _: (
            type(torch.ones(1).storage()._untyped_storage)(storage.nbytes()).copy_(storage)
            if lazy.is_supported()
            else storage
        ),
        lambda storage, _: storage.fill_(1),
        lambda storage, _: storage.share_memory_(),
        set_first_byte,
    ],
    ids=["clone", "copy", "fill", "share", "set"],
)
def test_a_map_location_may_use_the_values(load, function, path):
    loaded, expected = load(path, function), torch.load(path, function)
    assert loaded["model"]["bias"].is_shared() == expected["model"]["bias"].is_shared()
    assert_alike(loaded, expected)


def test_a_map_location_is_asked_what_torch_asks_it(load, tmp_path):
    path, asked = save([ballast(), payloads.views()], tmp_path / "a.pt"), [[], []]
    for loader, calls in zip((load, torch.load), asked):
        loader(path, lambda s, tag, calls=calls: calls.append((s.nbytes(), s.device, tag)))
    assert asked[0] == asked[1]


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("buffering", [0, -1])
def test_an_open_file_streams_and_may_then_close(load, form, buffering, tmp_path):
    path = save({"weight": ballast()}, tmp_path / "a.pt", **FORMATS[form])
    with open(path, "rb", buffering=buffering) as file:
        loaded = load(file)
        assert not file.closed
    assert is_lazy(loaded["weight"]) == lazy.is_supported()
    assert_alike(loaded, torch.load(path))


def test_payloads_that_follow_each_other_in_one_file(load, tmp_path):
    with open(tmp_path / "a.pt", "wb") as file:
        for seed in range(2):
            torch.save(ballast(seed), file, **FORMATS["legacy"])
        file.write(b"the end")
    with open(tmp_path / "a.pt", "rb") as file:
        assert_alike([load(file), load(file), file.read()], [ballast(0), ballast(1), b"the end"])


def test_other_file_objects_are_left_to_torch(load, path, tmp_path):
    with gzip.open(tmp_path / "a.gz", "wb", 0) as packed:
        packed.write(path.read_bytes())
    with gzip.open(tmp_path / "a.gz") as packed, open(path, "r+b") as writable:
        for file in (io.BytesIO(path.read_bytes()), packed, writable):
            loaded = load(file)
            assert not is_unread(loaded["model"]["weight"])
            assert_alike(loaded, torch.load(path))


def test_a_compressed_archive(load, path, tmp_path):
    path = rezip(path, tmp_path / "b.pt", compression=zipfile.ZIP_DEFLATED)
    assert_alike(load(path), torch.load(path))


@needs_lazy_tensors
def test_a_big_endian_archive(load, path, tmp_path):
    path = rezip(path, tmp_path / "b.pt", lambda n, data: b"big" if n == "byteorder" else data)
    assert_same(load(path)["model"], torch.load(path)["model"])


class Runs:
    def __reduce__(self):
        return os.mkdir, ("made by the file",)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("is_open", [False, True])
def test_by_default_no_code_runs(form, is_open, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = save([ballast(), Runs()], tmp_path / "a.pt", **FORMATS[form])
    with refused(r"posix\.mkdir", "weights_only=False") as caught:
        lazyload.load(io.BytesIO(path.read_bytes()) if is_open else path)
    assert isinstance(caught.value, pickle.UnpicklingError)
    assert os.listdir() == ["a.pt"]


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_program_needs_trust(tmp_path):
    torch.jit.trace(torch.nn.Linear(1100, 1000), torch.rand(1100)).save(str(tmp_path / "a.pt"))
    with pytest.raises(RuntimeError, match="TorchScript"):
        lazyload.load(tmp_path / "a.pt")
    for loaded in (trusting_load(tmp_path / "a.pt"), patched_load(tmp_path / "a.pt", **TRUSTING)):
        assert isinstance(loaded, torch.jit.ScriptModule)


@needs_lazy_tensors
def test_safe_globals_are_torchs(load, tmp_path):
    path = save([ballast(), payloads.Doubling(torch.ones(2))], tmp_path / "a.pt")
    before = list(torch.serialization.get_safe_globals())
    with pytest.raises(pickle.UnpicklingError, match=r"payloads\.Doubling"):
        load(path, weights_only=True)
    torch.serialization.add_safe_globals([payloads.Doubling])
    try:
        assert_alike(load(path, weights_only=True), torch.load(path, weights_only=True))
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def test_another_pickle_module_sees_the_values(path):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            return (lambda *given: found(*given).sum().item()) if "rebuild" in name else found

    module = types.SimpleNamespace(__name__="sums", Unpickler=Unpickler, load=pickle.load)
    assert patched_load(path, pickle_module=module) == torch.load(path, pickle_module=module)
    assert is_unread(
        patched_load(f=path, pickle_module=pickle, encoding="ascii")["model"]["weight"]
    )


@needs_lazy_tensors
def test_mmap_is_left_to_torch(path, caplog):
    with caplog.at_level(logging.INFO, "lazyload"):
        assert type(patched_load(path, mmap=True)["model"]["weight"]) is torch.Tensor
    assert "model.pt by itself: it asks for mmap" in caplog.text


def test_a_small_file_is_left_to_torch_under_patch_alone(tmp_path, caplog):
    path = save(torch.rand(300), tmp_path / "a.pt")
    with caplog.at_level(logging.INFO, "lazyload"):
        assert not is_unread(patched_load(path))
    assert "a.pt by itself: it is under 4.0 MiB" in caplog.text
    assert is_unread(lazyload.load(path))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-500])


def without_a_record(path):
    os.replace(rezip(path, f"{path}.new", lambda n, data: None if n == "data/1" else data), path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (os.remove, "does not exist"),
        (cut_off, "cut off"),
        (without_a_record, "missing"),
        (lambda path: path.write_bytes(b"<html>" * 1_000_000), "HTML|web page"),
    ],
)
def test_a_bad_file_gives_torchs_error_under_patch_and_a_diagnosis_from_load(spoil, cause, path):
    spoil(path)
    with pytest.raises(Exception) as theirs:
        torch.load(path)
    with pytest.raises(type(theirs.value)) as ours:
        patched_load(path)
    assert str(ours.value) == str(theirs.value)
    with refused("model.pt", cause) as caught:
        lazyload.load(path)
    assert isinstance(caught.value, FileNotFoundError) == (spoil is os.remove)


@pytest.mark.parametrize("location", [None, lambda storage, _: storage.clone()])
def test_damaged_values_are_named(load, location, path):
    flip_byte_of(path, ballast())
    with refused("model.pt is damaged", r"model\.weight"):
        load(path, location)["model"]["weight"].sum()
    assert not torch.equal(lazyload.load(path, verify=False)["model"]["weight"], ballast())


@needs_lazy_tensors
def test_a_file_that_another_program_rewrote_is_named(load, path):
    loaded = load(path)
    os.system(f"echo new > {path}")
    with refused("model.pt was truncated"):
        loaded["model"]["weight"].sum()


def open_files():
    return len(os.listdir("/proc/self/fd"))


def test_the_file_closes_with_its_last_tensor(load, path):
    load(path)
    gc.collect()  # or an earlier test's file may close meanwhile
    before, weight = open_files(), load(path)["model"]["weight"]
    weight.sum()
    assert open_files() > before
    del weight
    assert open_files() == before


def test_kept_files_leave_room_for_the_programs_own(load, path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (2 * open_files() + 30, limits[1]))
    try:
        kept = [load(path)["model"]["weight"][0] for _ in range(open_files() + 40)]
        assert len({row.sum().item() for row in kept}) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_load_takes_safetensors_under_any_name(tmp_path):
    save_file({"a": ballast(), "b": torch.arange(3), "none": torch.ones(0)}, tmp_path / "a.bin")
    expected = load_file(tmp_path / "a.bin")
    with open(tmp_path / "a.bin", "rb") as file:
        for loaded in (lazyload.load(file), lazyload.load(tmp_path / "a.bin", {"cpu": "cpu"})):
            assert is_unread(loaded["a"])
            assert_same(loaded, expected)


@pytest.mark.parametrize("form", FORMATS)
def test_load_takes_a_url(form, server, tmp_path):
    path = save([payloads.nested(), payloads.unusual_tensors()], tmp_path / "a.pt", **FORMATS[form])
    loaded = lazyload.load(f"{server.url}/a.pt")
    assert is_lazy(loaded[0]["model"]["0.weight"]) == lazy.is_supported()
    assert_alike(loaded, torch.load(path))


def test_load_takes_a_folder_with_one_file(tmp_path):
    path = save({"model": payloads.views(), "step": 4}, tmp_path / "last.pt")
    assert_alike(lazyload.load(tmp_path), torch.load(path))


def test_load_takes_a_folder_of_shards_which_may_then_go(tmp_path):
    weights = {"a": ballast(), "b": torch.arange(4)}
    files = {name: f"model-0000{n + 1}-of-00002.safetensors" for n, name in enumerate(weights)}
    for name, file in files.items():
        save_file({name: weights[name]}, tmp_path / file)
    index = f'{{"weight_map": {files}}}'.replace("'", '"')
    (tmp_path / "model.safetensors.index.json").write_text(index)
    loaded = lazyload.load(tmp_path)
    for file in files.values():
        (tmp_path / file).unlink()
    assert is_unread(loaded["a"])
    assert_same(loaded, weights)


@needs_lazy_tensors
@pytest.mark.filterwarnings("ignore")
def test_a_distributed_checkpoint_comes_back_nested(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {
        "model": {"0.weight": torch.rand(3, 2)},
        "optimizer": {"state": {"0.weight": {"step": torch.tensor(2.0)}}, "betas": (0.9, 0.99)},
        "step": 7,
    }
    dcp.save(state, checkpoint_id=tmp_path)
    loaded = lazyload.load(tmp_path)
    assert is_lazy(loaded["model"]["0.weight"])
    assert_alike(loaded, state)


def test_a_folder_of_several_ranks_is_not_passed_off_as_one(tmp_path):
    with refused("saved by 2 ranks", "lazy_state_dict"):
        lazyload.load(save_glm(tmp_path, whole_glm(), 2))


def test_wrong_arguments(path):
    with refused("a path, a URL or an open file"):
        lazyload.load(3)
    with refused("io must be"):
        lazyload.patch(io="fast")
    with pytest.raises(TypeError, match="dtype"):
        lazyload.load(path, dtype="float16")
    if HAS_WEIGHTS_ONLY:
        with pytest.raises(RuntimeError, match="explicit pickle_module"):
            patched_load(path, pickle_module=pickle, weights_only=True)
