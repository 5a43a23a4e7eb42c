"""lazy_state_dict, as other people's loading code uses it."""

import collections
import copy
import dataclasses
import gc
import io
import logging
import os
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support import (
    assert_same,
    bytes_read,
    flip_byte_of,
    glm_rank,
    needs_lazy_tensors,
    python,
    random,
    refused,
    rezip,
    save,
    save_glm,
    whole_glm,
)
from torch import nn

import lazyload

pytestmark = needs_lazy_tensors
MODES = [nullcontext, torch.no_grad, torch.inference_mode]


def network(seed, **options):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 4, **options), nn.BatchNorm1d(4, **options))


@pytest.fixture
def weight():
    return random(512, 1024, dtype=torch.float32, seed=0)


@pytest.fixture
def path(tmp_path, weight):
    return save({"w": weight}, tmp_path / "a.pt")


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_reads_only_the_bytes_that_it_needs(path, weight, mode):
    def part(w):
        return torch.cat([w.narrow(0, 8, 4), w[100:104]]).t().contiguous().to(torch.bfloat16)

    with lazyload.lazy_state_dict(path, io="pread") as state, mode():
        target = torch.empty(1024, 8, dtype=torch.bfloat16).copy_(part(state["w"]))
        before = bytes_read()  # torch has imported what it needs by now
        lazy = part(state["w"])
        assert bytes_read() - before < 1000
        target.zero_().copy_(lazy)
        assert 0 <= bytes_read() - before - 8 * 1024 * 4 < 1000
    assert torch.equal(target, part(weight))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_leaves_ordinary_tensors(tmp_path, mode, assign):
    expected = network(0)
    expected(torch.randn(5, 6))
    model = network(1, device="meta" if assign else "cpu")
    with lazyload.lazy_state_dict(save(expected.state_dict(), tmp_path / "a.pt")) as state, mode():
        model.load_state_dict(state, assign=assign)
    assert {type(tensor) for tensor in model.parameters()} == {nn.Parameter}
    assert {type(tensor) for tensor in model.buffers()} == {torch.Tensor}
    assert_same(model.state_dict(), expected.state_dict())
    if not (assign and mode is torch.inference_mode):
        model(torch.randn(5, 6)).sum().backward()
        assert model[0].weight.grad.shape == (4, 6)


def test_threads_share_one_dict(path, weight):
    target = torch.zeros_like(weight)
    with lazyload.lazy_state_dict(path) as state, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: target[n::16].copy_(state["w"][n::16]), range(16)))
    assert torch.equal(target, weight)


def test_a_rank_of_another_degree_with_a_cast(tmp_path):
    root = save_glm(tmp_path, whole_glm(), 8)
    state = lazyload.lazy_state_dict(root, 1, world_size=2, dtype="bf16")
    expected = {name: t.bfloat16() for name, t in glm_rank(whole_glm(), 1, 2).items()}
    assert_same({name: torch.empty_like(t).copy_(t) for name, t in state.items()}, expected)


def test_every_sample_family_equals_its_eager_load(samples):
    opened = 0
    for path in sorted((samples / "layouts").glob("*/")):
        try:
            expected = lazyload.load_tp_checkpoint(path, world_size=1, device="cpu")
        except lazyload.CheckpointError:
            continue
        with lazyload.lazy_state_dict(path, world_size=1) as state:
            halves = {name: t[..., ::2] if t.dim() else t for name, t in state.items()}
            actual = {name: torch.empty_like(t).copy_(t) for name, t in halves.items()}
        assert_same(actual, {name: t[..., ::2] if t.dim() else t for name, t in expected.items()})
        opened += 1
    assert opened >= 8


def test_deflated_records_are_read_in_any_order(path, weight, tmp_path):
    with lazyload.lazy_state_dict(rezip(path, tmp_path / "b.pt", compression=8)) as state:
        for row in (500, 3, 250):
            assert torch.equal(torch.empty(1024).copy_(state["w"][row]), weight[row])


def test_two_casts_round_twice(path, weight):
    lazy = lazyload.lazy_state_dict(path)["w"]
    actual = torch.empty(512, 1024).copy_(lazy.bfloat16().half())
    assert torch.equal(actual, weight.bfloat16().half().float())


def test_an_overflow_is_as_in_torch_with_a_warning(tmp_path, caplog):
    state = lazyload.lazy_state_dict(save({"w": torch.tensor([1.0, 1e6])}, tmp_path / "a.pt"))
    assert torch.empty(2).half().copy_(state["w"]).tolist() == [1.0, float("inf")]
    assert "'w' would overflow float16" in caplog.text


def test_a_change_shows_in_views_and_never_in_the_file(path, weight):
    saved = path.read_bytes()
    with lazyload.lazy_state_dict(path) as state:
        row, before = state["w"][3], state["w"].clone()
        state["w"].t().neg_()
        assert torch.equal(row, -weight[3])
        assert torch.equal(before, weight)
    assert path.read_bytes() == saved


def test_ways_out_of_torch_give_the_values(path, weight):
    def lazy():
        return lazyload.lazy_state_dict(path)["w"][:2]

    stream = io.BytesIO()
    torch.save(lazy(), stream)
    stream.seek(0)
    found = [torch.load(stream), copy.deepcopy(lazy()), torch.from_numpy(lazy().numpy())]
    found += [torch.tensor(lazy().tolist()), torch.from_dlpack(lazy()), torch.as_tensor(lazy())]
    assert all(torch.equal(tensor, weight[:2]) for tensor in found)
    assert lazy()[0, 0].item() == weight[0, 0].item()


def test_assigning_to_data_is_refused_and_leaves_the_parameter_whole(path):
    gc.collect()  # it is allowed while the tensors of other tests' `load` live
    parameter = nn.Parameter(torch.ones(512, 1024))
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        parameter.data = lazyload.lazy_state_dict(path)["w"]
    assert parameter.sum() == 512 * 1024


def test_a_copy_moves_the_version_counter(path):
    parameter = nn.Parameter(torch.ones(512, 1024))
    loss = (parameter * parameter).sum()
    with torch.no_grad():
        parameter.copy_(lazyload.lazy_state_dict(path)["w"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_after_the_block_a_tensor_works_or_says_that_its_file_changed(path, weight):
    descriptors = len(os.listdir("/proc/self/fd"))
    with lazyload.lazy_state_dict(path) as state:
        assert torch.equal(state["w"][0], weight[0])
    assert torch.equal(state["w"][1], weight[1])
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    save({"w": weight + 1, "more": weight[:1]}, path)
    with refused("changed"):
        state["w"].sum()


def test_slices_that_cover_a_record_are_checked_together(path, weight):
    flip_byte_of(path, weight[10])
    state, half = lazyload.lazy_state_dict(path), torch.empty(256, 1024)
    half.copy_(state["w"][:256])
    with refused("'?w'? fails its CRC"):
        half.copy_(state["w"][256:])


def test_the_log_says_what_was_read_and_checked(path, caplog):
    caplog.set_level(logging.INFO, "lazyload")
    with lazyload.lazy_state_dict(path) as state:
        state["w"][:256].sum()
    assert "read 1.0 MiB, and checksums covered 0 bytes" in caplog.text
    assert "1 unknown operation" in caplog.text


def test_the_usual_calls_import_nothing_more_of_torch(path):
    """Its dispatcher's first use would take more memory than the whole load."""
    script = f"""
import sys, torch, lazyload
w = lazyload.lazy_state_dict({str(path)!r})["w"]
part = torch.cat([w[:, :8], w.chunk(128, 1)[3]]).t().contiguous().to(w.device, torch.bfloat16)
torch.empty(8, 1024).copy_(part)
print("sympy" in sys.modules)"""
    assert python("-c", script).stdout == "False\n"


def test_damage_that_looks_like_an_overflow_is_still_damage(tmp_path):
    weight = torch.rand(2048, 2048) / 2 + 0.25
    data = bytearray(save({"w": weight}, tmp_path / "a.pt").read_bytes())
    data[data.index(weight[5].numpy().tobytes()) + 3] ^= 0x40
    (tmp_path / "a.pt").write_bytes(data)
    with refused("CRC"):
        weight.half().copy_(lazyload.lazy_state_dict(tmp_path / "a.pt")["w"])


def test_new_tensors_have_values_and_reshaped_slices_still_write_through(path, weight):
    w = lazyload.lazy_state_dict(path)["w"]
    assert torch.ones(1).mul_(w.new_tensor(3.0)).item() == 3
    w[:2].t_().zero_()
    w.unsafe_chunk(256)[1].zero_()
    assert not w[:4].any()
    assert torch.equal(w[4:], weight[4:])


def test_a_model_that_is_used_inside_the_block(tmp_path):
    path, models = save(network(0).state_dict(), tmp_path / "a.pt"), [network(1) for _ in range(3)]
    with lazyload.lazy_state_dict(path) as state:
        for model in models:
            model.load_state_dict({name: t.clone() for name, t in state.items()}, assign=True)
        loss = models[0](torch.randn(5, 6)).pow(3).sum()
        twin = copy.deepcopy(models[1])
        models[2].double()
    loss.backward()
    assert models[0][0].weight.grad.any()
    assert (type(twin[0].weight), twin[0].weight.requires_grad) == (nn.Parameter, True)
    assert {type(tensor) for tensor in models[2].buffers()} == {torch.Tensor}
    assert_same(models[2].state_dict(), network(0).double().state_dict())


def test_what_a_module_keeps_in_a_record_survives_a_save_over_the_file(tmp_path):
    record = dataclasses.make_dataclass("Record", ["value"])
    saved, path = {name: torch.randn(3) for name in "abcd"}, tmp_path / "a.pt"
    torch.save(saved, path)
    module = torch.nn.Module()
    with lazyload.lazy_state_dict(path) as state:
        module.a, module.b = record(state["a"]), types.SimpleNamespace(value=state["b"])
        module.c = collections.UserDict(value=state["c"])
        module.d = type("List", (list,), {})([state["d"]])
    torch.save([module.a.value, module.b.value, module.c["value"], module.d[0]], path)
    assert all(map(torch.equal, torch.load(path), saved.values()))


def test_a_gradient_is_read_though_nothing_else_was_kept(tmp_path):
    layer, saved = torch.nn.Linear(3, 3), torch.randn(3)
    torch.save({"gradient": saved}, tmp_path / "a.pt")
    with lazyload.lazy_state_dict(tmp_path / "a.pt") as state:
        layer.bias.grad = state["gradient"]
    assert type(layer.bias.grad) is torch.Tensor
    assert torch.equal(layer.bias.grad, saved)
