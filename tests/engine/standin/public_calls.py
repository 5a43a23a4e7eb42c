"""The public calls on the CUDA path. Run by test_cuda.py, in a process with the stand-in driver.

torch's part is a pointer, a device index and a stream, so CPU tensors play the GPU's memory.
"""

import ctypes
import importlib.util
import os
import signal
import threading
import time

import journeys
import pytest
import torch
from driver import cuda, report
from support import (
    IO_MODES,
    assert_same,
    flip_byte_of,
    glm_quantized,
    glm_rank,
    load,
    module_of,
    on_progress,
    random,
    refused,
    rezip,
    save,
    save_glm,
    torch_load,
    views_of_all_strides,
    whole_glm,
    write_live,
)

import lazyload
from lazyload import _native, lazy
from lazyload.core.dtypes import DTYPES
from lazyload.core.expression import cast
from lazyload.engine import executor
from lazyload.quantization import SCHEMES
from lazyload.runtime import devices
from lazyload.runtime.live import live
from lazyload.storage.local import LocalStorage

assert os.path.dirname(_native.__file__) == os.environ["PACKAGE"], "another build is in use"

DEVICE = 1
STREAM = cuda.standin_create_stream(DEVICE)


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setattr(devices, "cuda_target", lambda device: (DEVICE, STREAM))
    monkeypatch.setattr(devices, "gpu_memory", lambda device: devices.GpuMemory(1 << 30))
    events = calls("cuDevicePrimaryCtxRetain")
    yield
    assert report() == ""
    assert calls("cuDevicePrimaryCtxRetain") > events


def calls(function):
    return cuda.standin_calls(function.encode())


@pytest.fixture(scope="module")
def weights():
    tensors = {f"small.{n}": random(n, 7) for n in range(40)}
    return {**tensors, "large": random(5000, 4099), "turned": random(300, 200).t()}


@pytest.fixture
def path(tmp_path, weights):
    return save(weights, tmp_path / "model.pt")


@pytest.mark.parametrize("io", IO_MODES)
def test_a_load_uses_only_its_own_device(path, weights, io):
    before = calls("retain 0")
    assert_same(load(path, io=io), weights)
    assert calls("retain 0") == before


def test_the_default_stream(path, weights, monkeypatch):
    monkeypatch.setattr(devices, "cuda_target", lambda device: (0, 0))
    assert_same(load(path), weights)


def test_iterating_pins_once_and_may_stop_early(path, weights):
    pins = calls("cuMemHostRegister_v2")
    assert_same(dict(lazyload.iter_tensors(path, device="cpu")), weights)
    assert calls("cuMemHostRegister_v2") == pins + 1
    next(lazyload.iter_tensors(path, device="cpu"))


def test_one_ring_serves_two_devices(tmp_path, monkeypatch):
    weights = {"a": random(2000, 2000), "b": random(2000, 2000)}
    tensors = lazyload.iter_tensors(save(weights, tmp_path / "two.pt"), device="cpu")
    first = next(tensors)
    monkeypatch.setattr(devices, "cuda_target", lambda device: (0, 0))
    assert_same(dict([first, *tensors]), weights)


def test_copies_come_after_work_queued_on_the_stream(path, weights):
    model = module_of(weights)
    address, nbytes = ctypes.c_void_p(model.large.data_ptr()), 2 * model.large.numel()
    cuda.standin_queue_fill(ctypes.c_void_p(STREAM), address, ctypes.c_size_t(nbytes), 300)
    lazyload.load_into(model, path)
    assert_same(model.state_dict(), weights)


@pytest.mark.parametrize("buffer_size", ["64KiB", "32MiB"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_casts_go_through_pinned_slots(path, weights, dtype, buffer_size):
    loaded = load(path, dtype=dtype, buffer_size=buffer_size)
    assert_same(loaded, {name: tensor.to(dtype) for name, tensor in weights.items()})


def test_a_strided_destination_takes_a_cast(path, weights):
    model = module_of({name: tensor.float() for name, tensor in weights.items()})
    model.large.data = torch.zeros(5000, 4200)[:, :4099]
    lazyload.load_into(model, path)
    assert torch.equal(model.large, weights["large"].float())


def test_a_deepened_queue_pins_its_further_slots(path, weights, monkeypatch):
    monkeypatch.setattr(LocalStorage, "is_on_network", lambda *_: True)
    assert_same(load(path, io="direct", buffer_size="64MiB"), weights)


def test_other_threads_run_while_unpinning_waits_for_their_work(path, weights):
    unpins = calls("cuMemHostUnregister")

    def release():
        while calls("cuMemHostUnregister") == unpins:
            time.sleep(0.01)
        cuda.standin_release()

    cuda.standin_queue_hold(ctypes.c_void_p(cuda.standin_create_stream(DEVICE)))
    threading.Thread(target=release, daemon=True).start()
    assert_same(load(path), weights)


@pytest.mark.parametrize("buffer_size", ["64KiB", "32MiB"])  # in the first, a row fits no band
@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_goes_through_pinned_slots(tmp_path, bits, buffer_size):
    weights = {"a.attention.dense.weight": random(300, 10_000), "a.attention.dense.bias": random(9)}
    loaded = load(save(weights, tmp_path / "a.pt"), quantize=f"int{bits}", buffer_size=buffer_size)
    assert_same(loaded, glm_quantized(weights, bits))


@pytest.mark.parametrize(("saved", "degree"), [(4, 2), (1, 2)])
@pytest.mark.parametrize("bits", [0, 4])
def test_columns_go_as_pitched_copies(tmp_path, saved, degree, bits):
    whole = whole_glm(layers=1, hidden=1024, inner=1536)
    before, expected = calls("cuMemcpy2DAsync_v2"), glm_rank(whole, 1, degree)
    loaded = load(
        save_glm(tmp_path, whole, saved), 1, world_size=degree, quantize=(bits and "int4") or None
    )
    assert_same(loaded, glm_quantized(expected, bits) if bits else expected)
    assert bits or calls("cuMemcpy2DAsync_v2") > before


def test_a_driver_that_refuses_pitched_copies(tmp_path):
    weights = {"columns": random(50, 3000)[:, 1000:2000]}
    before = calls("cuMemcpy2DAsync_v2")
    cuda.standin_refuse_pitched(True)
    loaded = load(save(weights, tmp_path / "columns.pt"))
    cuda.standin_refuse_pitched(False)
    assert_same(loaded, weights)
    assert calls("cuMemcpy2DAsync_v2") > before


def test_rows_wider_than_the_largest_pitch(tmp_path):
    weights = {"columns": random(5, 600_000)[:, 1000:3000]}
    assert_same(load(save(weights, tmp_path / "wide.pt")), weights)


def test_casts_and_deflated_records(path, weights, tmp_path):
    assert_same(load(path, dtype=torch.float32), {n: t.float() for n, t in weights.items()})
    zeros = {"a": torch.arange(3_000_000) // 1000}
    assert_same(load(rezip(save(zeros, path), tmp_path / "z.pt", compression=8)), zeros)


@pytest.mark.parametrize(
    ("function", "nth"),
    [
        ("cuDevicePrimaryCtxRetain", 1),
        ("cuCtxPushCurrent_v2", 3),
        ("cuEventCreate", 4),
        ("cuMemcpyHtoDAsync_v2", 50),
        ("cuEventRecord", 6),
        ("cuEventSynchronize", 3),
    ],
)
def test_a_driver_failure_is_raised_with_nothing_in_flight(path, weights, function, nth):
    cuda.standin_fail(function.encode(), nth)
    with pytest.raises(RuntimeError, match=f"{function}: injected"):
        load(path)
    assert report() == ""
    assert_same(load(path), weights)


def test_a_ring_that_cannot_be_pinned_still_loads(path, weights, caplog):
    cuda.standin_fail(b"cuMemHostRegister_v2", 1)
    assert_same(load(path), weights)
    assert "could not be pinned" in caplog.text
    assert report() == "unpinned source\n"


def test_a_flipped_byte(path, weights):
    flip_byte_of(path, weights["large"])
    with refused("large", "CRC"):
        load(path)


@pytest.mark.parametrize("io", IO_MODES)
def test_a_file_that_shrinks_in_mid_copy(path, io, monkeypatch):
    # The stream is held up, so the workers are waiting for their slots when the file is cut.
    cuda.standin_queue_fill(
        ctypes.c_void_p(STREAM), ctypes.c_void_p(id(io)), ctypes.c_size_t(0), 1000
    )
    on_progress(monkeypatch, lambda: os.truncate(path, 1000))
    with refused("model.pt was truncated"):
        load(path, io=io)


def test_ctrl_c_drains_the_stream(path, monkeypatch):
    on_progress(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        load(path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_lazy_slices_go_through_the_driver(path, weights, dtype):
    large, before = weights["large"], calls("cuMemcpyHtoDAsync_v2")
    target = torch.zeros(5000, 4099, dtype=dtype)
    with lazyload.lazy_state_dict(path) as state:
        target[:, :2000].copy_(state["large"][:, 2099:])
        target[:, 2000:].copy_(state["large"].narrow(1, 0, 2099))
        turned = torch.empty(300, 200, dtype=dtype).copy_(state["turned"].t())
    assert torch.equal(target, large.roll(2000, 1).to(dtype))
    assert torch.equal(turned, weights["turned"].t().to(dtype))
    assert calls("cuMemcpyHtoDAsync_v2") > before


@pytest.mark.parametrize("buffer_bytes", [64 << 10, 32 << 20])
def test_tensors_of_any_strides_come_from_the_device(tmp_path, buffer_bytes):
    tensors, before = views_of_all_strides(), calls("cuMemcpyDtoHAsync_v2")
    leaves = {name: live(name, tensor) for name, tensor in tensors.items()}
    assert_same(write_live(tmp_path, leaves, buffer_bytes), tensors)
    assert calls("cuMemcpyDtoHAsync_v2") > before


def test_casts_and_quantization_of_two_devices_in_one_file(tmp_path, monkeypatch):
    name, weight, before = "a.dense.weight", random(900, 4000), calls("retain 0")
    tensors = SCHEMES["int4"].apply(name, live(name, weight))
    monkeypatch.setattr(devices, "cuda_target", lambda device: (0, 0))
    tensors["wide"] = cast(live("wide", weight), DTYPES["float32"])
    expected = {**glm_quantized({name: weight}, 4), "wide": weight.float()}
    assert_same(write_live(tmp_path, tensors), expected)
    assert calls("retain 0") > before


def test_copies_from_the_device_come_after_queued_work(tmp_path):
    tensor = torch.zeros(9 << 20, dtype=torch.uint8)
    address, nbytes = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(len(tensor))
    cuda.standin_queue_fill(ctypes.c_void_p(STREAM), address, nbytes, 300)
    assert write_live(tmp_path, {"a": live("a", tensor)})["a"].eq(0x55).all()


def test_a_few_columns_come_as_pitched_copies(tmp_path):
    columns, before = random(2000, 4000)[:, 100:200], calls("cuMemcpyDtoHAsync_v2")
    assert_same(write_live(tmp_path, {"a": live("a", columns)}), {"a": columns})
    assert calls("cuMemcpyDtoHAsync_v2") - before < 50


@pytest.mark.parametrize(
    "function", ["cuEventCreate", "cuMemcpyDtoHAsync_v2", "cuEventRecord", "cuEventSynchronize"]
)
def test_a_failed_copy_from_the_device_leaves_nothing_in_flight(tmp_path, weights, function):
    cuda.standin_fail(function.encode(), 2)
    with pytest.raises(RuntimeError, match=f"{function}: injected"):
        write_live(tmp_path, {"a": live("a", weights["large"])})


def count_calls(action):
    before = calls("any")
    action()
    return calls("any") - before


@pytest.mark.parametrize("cores", [2, 64])
def test_a_transposed_tensor_takes_few_more_calls_than_a_plain_one(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    weight = torch.arange(64 << 20, dtype=torch.int32).view(8192, 8192)
    model = module_of({"w": weight})
    path = save({"w": weight}, tmp_path / "plain.pt")
    plain = count_calls(lambda: load(path))
    model.w.data = model.w.data.t()
    turned = count_calls(lambda: lazyload.load_into(model, path))
    assert turned <= 4 * plain
    assert torch.equal(model.w, weight)


def test_permuted_tensors_go_through_a_scratch_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "SCRATCH_BYTES", 100_000)
    tensors = {
        name: t.detach() for name, t in views_of_all_strides().items() if t.is_floating_point()
    }
    path = save(tensors, tmp_path / "views.pt")
    tensors = torch_load(path)  # an old torch does not save that a view is negated
    assert_same(load(path), tensors)
    assert_same(load(path, dtype="bfloat16"), {n: t.bfloat16() for n, t in tensors.items()})
    flip_byte_of(save({"w": tensors["turned"]}, path), tensors["plain"])
    with refused("w fails its CRC"):
        load(path)


@pytest.mark.parametrize(
    ("cores", "buffer_size", "threads"), [(32, "32MiB", 28), (32, "80MiB", 64)]
)
def test_cores_and_buffer_decide_the_workers(tmp_path, monkeypatch, cores, buffer_size, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    weights, before = {"w": torch.arange(9 << 20)}, calls("cuEventCreate")
    path = save(weights, tmp_path / "a.pt")
    assert torch.equal(load(path, buffer_size=buffer_size, io="pread")["w"], weights["w"])
    assert calls("cuEventCreate") - before == threads


@pytest.mark.parametrize("cores", [2, 64])
def test_lazy_copies_of_an_expert_take_few_calls(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    weights = {str(n): random(2048, 768) for n in range(6)}  # of 3 MiB
    targets = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    targets["2"] = torch.zeros(768, 2048).half().t()

    def copy(name):
        return count_calls(lambda: targets[name].copy_(state[name]))

    with lazyload.lazy_state_dict(save(weights, tmp_path / "experts.pt")) as state:
        copy("0")  # pins the ring
        assert copy("1") <= 20
        assert copy("2") <= 20
    copy("3")
    assert report() == ""
    pins = calls("cuMemHostRegister_v2")
    assert copy("4") <= 20
    assert copy("5") <= 20
    assert (calls("cuMemHostRegister_v2"), report()) == (pins, "unpinned source\n")
    assert_same(targets, weights)


def test_a_saved_run_resumes(tmp_path):
    before = calls("cuMemcpyDtoHAsync_v2")
    journeys.save_and_resume_training(tmp_path, "cpu")
    assert calls("cuMemcpyDtoHAsync_v2") > before


def test_a_pretrained_model_loads_and_saves(tmp_path, monkeypatch):
    journeys.load_and_save_a_pretrained_model(tmp_path, "cpu", monkeypatch)


def test_a_script_under_run(tmp_path, path):
    load(path)  # for the fixture, which counts this process's calls
    preamble = f"""import atexit, sys
sys.path.append({os.path.dirname(__file__)!r})
from driver import cuda, report
from lazyload.runtime import devices
devices.cuda_target = lambda device: (0, 0)
atexit.register(lambda: print(cuda.standin_calls(b"cuMemcpyHtoDAsync_v2") > 0, report()))
"""
    assert journeys.run_a_script(tmp_path, "cpu", preamble).split()[2:] == ["True"]


# Left out where torch is too old, and not skipped: test_cuda.py takes any skip for a fault.
test_lazy_slices_go_through_the_driver.__test__ = lazy.is_supported()
test_lazy_copies_of_an_expert_take_few_calls.__test__ = lazy.is_supported()
test_a_script_under_run.__test__ = lazy.is_supported()
test_a_pretrained_model_loads_and_saves.__test__ = lazy.is_supported() and bool(
    importlib.util.find_spec("transformers")
)
