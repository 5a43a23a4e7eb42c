"""On a real GPU: `make gpu-test`. Only the published model needs a network, or its cache."""

import ctypes
import gc
import json
import os
import signal
import threading
from contextlib import contextmanager

import journeys
import pytest
import torch
from support import (
    IO_MODES,
    assert_same,
    cli,
    flip_byte_of,
    glm_quantized,
    glm_rank,
    module_of,
    needs_lazy_tensors,
    on_progress,
    published_model,
    python,
    random,
    refused,
    save,
    save_glm,
    torch_load,
    views_of_all_strides,
    whole_glm,
    write_live,
)

import lazyload
from lazyload.runtime import devices
from lazyload.runtime.live import live

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
BUSY_CYCLES = 1_500_000_000  # about a second
PUBLISHED = "google/bert_uncased_L-2_H-128_A-2"


@contextmanager
def stream_held():
    """Queues work on the current stream that ends only when the block does."""
    libc, semaphore = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.sem_init(semaphore, 0, 0)
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    assert ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(stream, libc.sem_wait, semaphore) == 0
    watchdog = threading.Timer(30, libc.sem_post, [semaphore])  # turns a hang into a failure
    watchdog.start()
    try:
        yield
        assert not torch.cuda.current_stream().query()
    finally:
        watchdog.cancel()
        libc.sem_post(semaphore)
        torch.cuda.synchronize()


@pytest.fixture(scope="module")
def weights():
    return {"large": random(9000, 8191), "turned": random(300, 200).t(), "one": random(1)}


@pytest.fixture
def path(tmp_path, weights):
    return save(weights, tmp_path / "model.pt")


@pytest.mark.parametrize("io", IO_MODES)
def test_the_default_device_is_the_current_gpu(path, weights, io, caplog):
    loaded = lazyload.load_tp_checkpoint(path, io=io)
    assert {t.device for t in loaded.values()} == {
        torch.device("cuda", torch.cuda.current_device())
    }
    assert_same(loaded, weights)
    assert "pinned" not in caplog.text


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_second_device_and_a_model_across_two(path, weights):
    assert_same(lazyload.load_tp_checkpoint(path, device="cuda:1"), weights)
    assert torch.cuda.current_device() == 0
    model = module_of(weights, "cuda:0")
    model.large.data = model.large.data.to("cuda:1")
    lazyload.load_into(model, path)
    assert_same(model.state_dict(), weights)
    assert (model.large.device.index, model.one.device.index) == (1, 0)


@pytest.mark.parametrize("waits", [True, False])
def test_memory_that_queued_work_still_uses(path, weights, monkeypatch, waits):
    if not waits:  # which leaves only the order on the stream
        monkeypatch.setattr(devices, "await_stream", lambda *_: None)
        monkeypatch.setattr(devices, "drain_stream", lambda _: None)
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = torch.empty_like(weights["large"], device="cuda").fill_(7)  # loads the kernel
        address = earlier.data_ptr()
        torch.cuda._sleep(BUSY_CYCLES)
        earlier.fill_(7)
        del earlier
        assert not torch.cuda.current_stream().query()
        loaded = lazyload.load_tp_checkpoint(path)
    torch.cuda.synchronize()
    assert loaded["large"].data_ptr() == address
    assert_same(loaded, weights)


def test_ctrl_c_ends_a_wait_for_queued_work(path, weights, monkeypatch):
    model, query = module_of(weights, "cuda"), torch.cuda.Stream.query
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

    def interrupt_once_it_waits(stream):
        monkeypatch.undo()
        assert not query(stream)
        os.kill(os.getpid(), signal.SIGINT)

    with stream_held(), pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(torch.cuda.Stream, "query", interrupt_once_it_waits)
        lazyload.load_into(model, path)
    assert not model.large.any()
    lazyload.load_into(model, path)
    assert_same(model.state_dict(), weights)


def test_a_failure_in_mid_copy_leaves_the_gpu_usable(path, weights, monkeypatch):
    model, was_busy = module_of(weights, "cuda"), []

    def cut():
        was_busy.append(not torch.cuda.current_stream().query())
        os.truncate(path, 1000)

    with monkeypatch.context() as patch, refused("truncated"):
        patch.setattr(devices, "drain_stream", lambda _: torch.cuda._sleep(BUSY_CYCLES))
        on_progress(patch, cut)
        lazyload.load_into(model, path)
    assert was_busy[0]
    assert_same(lazyload.load_tp_checkpoint(save(weights, path)), weights)
    flip_byte_of(path, weights["large"])
    with refused("large", "CRC"):
        lazyload.load_tp_checkpoint(path)


@pytest.mark.parametrize(("saved", "degree"), [(8, 4), (1, 2)])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("start", ["meta", "cpu"])
def test_resharding_and_quantizing_match_the_cpu(tmp_path, saved, degree, quantize, start):
    whole = whole_glm(layers=1, hidden=2048, inner=5632)
    expected = glm_rank(whole, 1, degree)
    expected = glm_quantized(expected, int(quantize[3])) if quantize else expected
    model, root = module_of(expected, start), save_glm(tmp_path, whole, saved)
    with torch.cuda.stream(torch.cuda.Stream()):
        lazyload.load_into(model, root, 1, world_size=degree, quantize=quantize, device="cuda")
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_same(model.state_dict(), expected)


def test_zero_and_subnormal_rows_quantize_as_on_the_cpu(tmp_path):
    weights = {"a.q_proj.weight": random(3, 64) * torch.tensor([[0], [2e-6], [1]]).half()}
    path = save(weights, tmp_path / "rows.pt")
    on_gpu = dict(lazyload.iter_tensors(path, quantize="int4"))
    assert_same(on_gpu, lazyload.load_tp_checkpoint(path, quantize="int4", device="cpu"))


@pytest.mark.skipif(torch.__version__ < "2.1", reason="this torch lacks expandable segments")
@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_the_other_allocators(tmp_path, setting):
    path = save({"w": random(9000, 9000)[:, 500:8500]}, tmp_path / "columns.pt")
    script = """import sys, lazyload, support
support.assert_same(lazyload.load_tp_checkpoint(sys.argv[1]), support.torch_load(sys.argv[1]))"""
    python("-c", script, path, PYTORCH_CUDA_ALLOC_CONF=setting)


def test_casts(tmp_path):
    fine = {"w": random(3000, 7001, dtype=torch.bfloat16)}
    loaded = lazyload.load_tp_checkpoint(save(fine, tmp_path / "a.pt"), dtype=torch.float16)
    assert_same(loaded, {"w": fine["w"].half()})
    with refused("'w'", "overflow"):
        lazyload.load_tp_checkpoint(
            save({"w": fine["w"] * 1e9}, tmp_path / "a.pt"), dtype="float16"
        )


def test_a_result_that_does_not_fit(path):
    gc.collect()  # or an earlier test's tensors could be freed later, and make room
    torch.cuda.empty_cache()
    filler = torch.empty(
        torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda"
    )
    try:
        with refused("does not fit", "GPU memory"):
            lazyload.load_tp_checkpoint(path)
    finally:
        del filler
        torch.cuda.empty_cache()


def test_doctor_copies_to_every_gpu():
    gpus = json.loads(cli("doctor", "--json").stdout)["driver"]["gpus"]
    assert [gpu["pinned_copy"] for gpu in gpus] == [True] * torch.cuda.device_count()


def test_a_published_model_gives_transformers_own_outputs():
    transformers = pytest.importorskip("transformers")
    accelerate = pytest.importorskip("accelerate")
    folder = published_model(PUBLISHED)
    expected = transformers.BertForPreTraining.from_pretrained(folder).cuda()
    with accelerate.init_empty_weights():
        model = transformers.BertForPreTraining(expected.config).eval()
    model.tie_weights()
    assert lazyload.load_into(model, folder, device="cuda").missing_keys == []
    tokens = torch.arange(1000, 1016, device="cuda")[None]
    assert torch.equal(model(tokens).prediction_logits, expected(tokens).prediction_logits)


def test_a_load_fits_in_the_free_blocks_of_a_split_segment(path):
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
    holder = torch.empty(12 << 20, dtype=torch.uint8, device="cuda")  # splits that segment
    try:
        assert_same(lazyload.load_tp_checkpoint(path), torch_load(path))
    finally:
        del holder
        torch.cuda.empty_cache()


@needs_lazy_tensors
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_lazy_slices_land_on_the_gpu(path, weights, dtype):
    large, target = weights["large"], torch.zeros(9000, 8191, dtype=dtype, device="cuda")
    with lazyload.lazy_state_dict(path) as state, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES // 10)
        target.fill_(7)  # must not land after the copies
        target[:, :4000].copy_(state["large"][:, 4191:])
        target[:, 4000:].copy_(state["large"].narrow(1, 0, 4191).to("cuda"))
        moved = torch.nn.Parameter(state["turned"].t().to("cuda", dtype))
    torch.cuda.synchronize()
    assert torch.equal(target.cpu(), large.roll(4000, 1).to(dtype))
    assert (type(moved), moved.device.type) == (torch.nn.Parameter, "cuda")
    assert torch.equal(moved.cpu(), weights["turned"].t().to(dtype))


@needs_lazy_tensors
def test_a_pretrained_model_loads_and_saves_as_with_transformers(tmp_path, monkeypatch):
    journeys.load_and_save_a_pretrained_model(tmp_path, "cuda", monkeypatch)


def test_a_script_under_run(tmp_path):
    journeys.run_a_script(tmp_path, "cuda")


def test_a_saved_run_resumes(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        journeys.save_and_resume_training(tmp_path, "cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_transposed_tensor_goes_through_the_scratch(tmp_path, weights, dtype):
    turned = {"w": weights["large"].t()}
    with torch.cuda.stream(torch.cuda.Stream()):
        loaded = lazyload.load_tp_checkpoint(save(turned, tmp_path / "a.pt"), dtype=dtype)
    assert_same(loaded, {"w": turned["w"].to(dtype)})


@needs_lazy_tensors
def test_small_lazy_copies_inside_and_after_the_block(tmp_path):
    weights = {str(n): random(2048, 768) for n in range(6)}
    targets = {name: torch.zeros_like(weight, device="cuda") for name, weight in weights.items()}
    with lazyload.lazy_state_dict(save(weights, tmp_path / "experts.pt")) as state:
        for name in "012":
            targets[name].copy_(state[name])
    for name in "345":
        targets[name].copy_(state[name])
    assert_same(targets, weights)


@pytest.mark.parametrize("location", [None, "cpu", "cuda", lambda storage, _: storage.cuda()])
def test_a_patched_torch_load_puts_tensors_where_torch_does(location, tmp_path):
    weight = random(2000, 2000).cuda()
    path = save(
        {"weight": weight, "row": weight[3], "sparse": weight[:2].to_sparse()}, tmp_path / "a"
    )
    expected, model = torch.load(path, location), torch.nn.Linear(2000, 2000, bias=False).cuda()
    with lazyload.patch():
        loaded = torch.load(path, location)
    assert [t.device for t in loaded.values()] == [t.device for t in expected.values()]
    assert torch.equal(loaded["sparse"].to_dense().cuda(), weight[:2])
    model.load_state_dict({"weight": loaded["weight"]})
    assert torch.equal(model.weight, weight.float())
    model.weight.data = loaded["weight"].cuda()
    assert torch.equal(model.weight, weight)
    assert torch.equal(loaded["row"].to("cuda"), weight[3])


def test_tensors_of_any_strides_are_read_from_every_gpu(tmp_path, caplog):
    tensors = {
        f"{index}.{name}": tensor
        for index in range(min(torch.cuda.device_count(), 2))
        for name, tensor in views_of_all_strides(f"cuda:{index}").items()
    }
    assert_same(write_live(tmp_path, {n: live(n, t) for n, t in tensors.items()}), tensors)
    assert "pinned" not in caplog.text


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("is_turned", [False, True])  # torch gathers it, and would wait for both
def test_a_tensor_is_read_after_the_work_on_its_stream(tmp_path, monkeypatch, waits, is_turned):
    if not waits:  # which leaves only the order on the stream
        monkeypatch.setattr(devices, "await_stream", lambda *_: None)
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.empty(3000, 3000, device="cuda").fill_(1)
        torch.cuda._sleep(BUSY_CYCLES)
        tensor.fill_(7)
        written = write_live(tmp_path, {"a": live("a", tensor.t() if is_turned else tensor)})
    assert written["a"].eq(7).all()
