"""Where a lazy tensor must step aside, and where it must not."""

import copy
import gc
import os
import pickle
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from programs import through_a_file
from support import assert_same, bytes_read, needs_lazy_tensors, on_progress, random, save
from torch import nn

import lazyload

pytestmark = needs_lazy_tensors


@pytest.fixture
def weight():
    return random(512, 1024, dtype=torch.float32, seed=0)


@pytest.fixture
def path(tmp_path, weight):
    return save({"w": weight}, tmp_path / "a.pt")


@pytest.fixture
def lazy(path):
    return lazyload.lazy_state_dict(path, io="pread")["w"]


def test_a_deep_copy_gives_each_tensor_its_own_values(tmp_path):
    expected = {f"w{n}": torch.full((3,), float(n)) for n in range(40)}
    path, seen = save(expected, tmp_path / "a.pt"), {}
    assert_same(copy.deepcopy(dict(lazyload.lazy_state_dict(path))), expected)
    model = nn.ParameterDict({name: nn.Parameter(torch.zeros(3)) for name in expected})
    model._register_load_state_dict_pre_hook(lambda state, *_: seen.update(copy.deepcopy(state)))
    lazyload.load_into(model, path)
    assert_same(seen, expected)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, through_a_file, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_copies_and_pickles_keep_requires_grad_and_attributes(lazy, weight, duplicate):
    lazy.requires_grad_().note = "sharded"
    twin = duplicate(lazy)
    assert (type(twin), twin.requires_grad, twin.note) == (torch.Tensor, True, "sharded")
    assert torch.equal(twin, weight)


def test_a_write_through_a_view_reaches_the_base_s_graph(lazy):
    p = nn.Parameter(torch.ones(1024))
    lazy[0].add_(p)
    (lazy * 2).sum().backward()
    assert torch.equal(p.grad, torch.full((1024,), 2.0))


def test_autograd_notices_a_change_to_the_base_of_a_view(lazy):
    loss = (nn.Parameter(torch.ones(1024)) * lazy[0]).sum()
    lazy.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Scale(torch.autograd.Function):
    """As Megatron's layers use their weights, which torch tells no subclass of."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * 3


def test_gradients_pass_through_a_custom_function(path):
    with lazyload.lazy_state_dict(path) as state:
        p = nn.Parameter(state["w"])
        loss = Scale.apply(p).sum()
    loss.backward()
    assert type(p) is nn.Parameter
    assert torch.equal(p.grad, torch.full((512, 1024), 3.0))


@pytest.mark.parametrize("index", [slice(2, 4), (slice(None), slice(2, 4))])
def test_a_parameter_that_is_a_slice_keeps_its_aliases_and_holds_no_more(path, weight, index):
    with lazyload.lazy_state_dict(path) as state:
        p = nn.Parameter(state["w"][index])
        data = p.data
    data.add_(1)
    assert torch.equal(p, weight[index] + 1)
    assert p.untyped_storage().nbytes() == p.nbytes


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_a_join_keeps_channels_last(lazy, weight, join):
    def joined(w):
        return join([w.view(8, 64, 32, 32).contiguous(memory_format=torch.channels_last)] * 2, 2)

    assert joined(lazy).stride() == joined(weight).stride()


def test_a_target_that_overlaps_itself_is_written_as_torch_does(lazy, weight):
    actual, expected = torch.zeros(8), torch.zeros(8)
    actual.unfold(0, 4, 2).copy_(lazy[:3, :4])
    expected.unfold(0, 4, 2).copy_(weight[:3, :4])
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.int64])
@pytest.mark.parametrize("whole", [lambda w: w, lambda w: torch.cat([w[256:], w[:256]], 1)])
def test_a_view_as_another_dtype_reads_only_its_slice(lazy, weight, dtype, whole):
    expected = whole(weight).view(dtype)[7:9]
    target = torch.empty_like(expected).copy_(whole(lazy.clone()).view(dtype)[:2])  # to warm up
    before = bytes_read()
    target.copy_(whole(lazy).view(dtype)[7:9])
    assert bytes_read() - before < expected.nbytes + 1000
    assert torch.equal(target, expected)


def slice_a_stack(rows):
    return torch.stack([torch.empty(1024).copy_(row) for row in torch.stack(rows)])


def append_in_a_loop(rows):
    whole = rows[0][None]
    for row in rows[1:]:
        whole = torch.cat([whole, row[None]])
    return torch.empty(whole.shape).copy_(whole)


def prepend_in_a_loop(rows):
    whole = rows[-1][None]
    for row in rows[-2::-1]:
        whole = torch.cat([row[None], whole])
    return torch.empty(whole.shape).copy_(whole)


@pytest.mark.parametrize("gather", [slice_a_stack, append_in_a_loop, prepend_in_a_loop])
def test_the_work_on_many_parts_grows_with_their_number(lazy, weight, gather):
    def count_calls(n):
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            result = gather(lazy[:n].unbind())
        finally:
            sys.setprofile(None)
        assert torch.equal(result, weight[:n])
        return len(calls)

    count_calls(2)
    assert count_calls(400) < 5 * count_calls(100)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_read_can_read(path, weight, monkeypatch):
    parent, is_reading, is_done = os.getpid(), threading.Event(), threading.Event()
    on_progress(monkeypatch, lambda: os.getpid() == parent and (is_reading.set(), is_done.wait()))
    state, expected = lazyload.lazy_state_dict(path), weight[3].tolist()
    with ThreadPoolExecutor(1) as pool:
        try:
            reading = pool.submit(state["w"].numpy)
            assert is_reading.wait(60)
            child = os.fork()
            if not child:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    with state:
                        found = state["w"].numpy()[3].tolist()
                    os._exit(found != expected)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        finally:
            is_done.set()
    assert reading.result()[3].tolist() == expected


def test_threads_may_make_one_tensor_real_together(path, weight):
    p = nn.Parameter(torch.tensor(2.0))
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            w = lazyload.lazy_state_dict(path)["w"]
            rows = list(pool.map(lambda n, w=w: w.narrow(0, n, 1)[0] * p, range(16)))
            assert torch.equal(torch.stack(rows), weight[:16] * 2)


def test_optimizer_state_is_real_after_the_block_so_the_file_can_be_replaced(tmp_path):
    model = nn.Linear(3, 2)
    saved = torch.optim.AdamW(model.parameters())
    model(torch.ones(3)).sum().backward()
    saved.step()
    expected = {f"{n}.{k}": t for n, s in saved.state_dict()["state"].items() for k, t in s.items()}
    path, optimizer = save(expected, tmp_path / "a.pt"), torch.optim.AdamW(model.parameters())
    with lazyload.lazy_state_dict(path) as lazies:
        keys = ("step", "exp_avg", "exp_avg_sq")
        state = {n: {key: lazies[f"{n}.{key}"] for key in keys} for n in range(2)}
        optimizer.load_state_dict({**saved.state_dict(), "state": state})
    torch.save(optimizer.state_dict(), path)
    found = torch.load(path, weights_only=True)["state"]
    assert_same({f"{n}.{k}": t for n, own in found.items() for k, t in own.items()}, expected)


def test_whatever_a_module_keeps_is_real_after_the_block(path, weight):
    module = nn.Linear(1024, 1)
    with lazyload.lazy_state_dict(path) as state:
        module.table = state["w"][0]
        module.experts = {"first": [state["w"][1].half()]}
        module.weight.scale = state["w"][2]
        module.weight.grad = state["w"][3:4]
        loose = state["w"][4]
    path.unlink()
    kept = module.table, module.experts["first"][0], module.weight.scale, module.weight.grad
    assert {type(tensor) for tensor in kept} == {torch.Tensor}
    assert all(map(torch.equal, kept, (weight[0], weight[1].half(), weight[2], weight[3:4])))
    assert type(loose) is not torch.Tensor


def test_the_block_s_end_keeps_no_other_object_alive(path):
    other = nn.Linear(1, 1)
    found = weakref.ref(other)
    gc.disable()
    try:
        with lazyload.lazy_state_dict(path) as state:
            other.table = state["w"]
        del other
        assert found() is None
    finally:
        gc.enable()


def test_another_subclass_sees_its_calls(lazy, weight):
    class Tagged(torch.Tensor):
        pass

    assert type(lazy[0] + torch.ones(1024).as_subclass(Tagged)) is Tagged
    assert torch.equal(lazy.as_subclass(Tagged), weight)


def test_a_view_knows_its_base(lazy):
    assert lazy[0][:2]._base is lazy
    assert (lazy[0]._is_view(), lazy[0].detach()._is_view()) == (True, False)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_may_swap_its_tensors(lazy, weight, assign):
    module = nn.Linear(1024, 512, bias=False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        module.load_state_dict({"weight": lazy}, assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert torch.equal(module.weight, weight)


def test_a_call_that_returns_its_eager_tensor_returns_the_lazy_one(lazy):
    row = lazy[0]
    assert row.flatten() is row
