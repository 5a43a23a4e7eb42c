"""Sharded models on four real ranks. The answer is the whole tensor that torch gathers."""

import itertools

import torch
import torch.distributed as dist
from ranks import run_ranks
from runs import counted_runs
from support import assert_same, bytes_read, needs_lazy_tensors, save
from torch import nn

import lazyload

pytestmark = needs_lazy_tensors


def network(device="cpu", inner=16):
    """Over four ranks, 7 rows are uneven, and 2 leave two ranks with nothing."""
    torch.manual_seed(0)
    sizes = [(6, inner), (inner, 7), (7, 2)]
    model = nn.Sequential(*(nn.Linear(*size, device=device) for size in sizes))
    model.register_buffer("scale", torch.rand(3, device=device))
    return model


def shard(model, how, ranks=4):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    shape, names = ((2, 2), ("dp", "tp")) if how in ("both", "hybrid") else ((ranks,), (how,))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if "tp" in names and how != "hybrid":
        plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tp"], plan)
    if "dp" in names:
        fully_shard(model, mesh=mesh if how == "hybrid" else mesh["dp"])
    return model


def blank(model):
    with torch.no_grad():
        for tensor in model.state_dict(keep_vars=True).values():
            tensor.zero_()
    return model


def gathered(model):
    state = model.state_dict()
    return {name: getattr(t, "full_tensor", t.clone)() for name, t in state.items()}


def fill_every_way(rank, paths):
    for how in ("dp", "tp", "both", "hybrid"):
        for inner, path in paths.items():
            if how == "both" and inner % 4:
                continue  # FSDP refuses what tensor parallelism cut unevenly
            for device, dtype in (("cpu", None), ("meta", None), ("meta", torch.bfloat16)):
                model = blank(shard(network(device, inner), how))
                lazyload.load_into(model, path, dtype=dtype)
                expected = network(inner=inner).to(dtype)
                assert_same(gathered(model), expected.state_dict())
                if inner % 4 == 0:
                    inputs = torch.ones(3, 6, dtype=dtype)
                    torch.testing.assert_close(model(inputs), expected(inputs), atol=0.02, rtol=0)


def test_fsdp_tensor_parallelism_and_both(tmp_path):
    paths = {n: save(network(inner=n).state_dict(), tmp_path / f"{n}.pt") for n in (16, 10)}
    assert [(o.error, o.log) for o in run_ranks(fill_every_way, paths)] == [("", "")] * 4


def fill_alone(rank, path, sharded):
    model = blank(shard(network(inner=1 << 16), "dp"))
    lazyload.load_into(model, path)  # torch imports what it needs
    blank(model)
    before = bytes_read()
    if rank == 2:  # a collective would hang
        lazyload.load_into(model, path, concurrency=None, io="pread")
    nbytes = bytes_read() - before
    dist.barrier()
    lazyload.load_into(model, sharded)
    assert_same(gathered(model), network(inner=1 << 16).state_dict())
    return nbytes


def test_a_rank_reads_only_its_shard_and_from_a_split_checkpoint_too(tmp_path):
    path = save(network(inner=1 << 16).state_dict(), tmp_path / "a.pt")
    rules = {"0.*": lazyload.Split(0), "1.weight": lazyload.Split(1), "*": lazyload.Replicate()}
    lazyload.convert(path, tmp_path / "split", world_size=2, rules=rules)
    outcomes = run_ranks(fill_alone, path, tmp_path / "split")
    assert [outcome.error for outcome in outcomes] == [""] * 4
    assert 0.25 < outcomes[2].value / path.stat().st_size < 0.3


def fill_by_load_state_dict(rank, path):
    model = blank(shard(network(), "both"))
    with lazyload.lazy_state_dict(path) as state:
        model.load_state_dict(state)
    assert_same(gathered(model), network().state_dict())


def test_load_state_dict_takes_whole_lazy_tensors(tmp_path):
    outcomes = run_ranks(fill_by_load_state_dict, save(network().state_dict(), tmp_path / "a.pt"))
    assert [outcome.error for outcome in outcomes] == [""] * 4


def count_runs(rank, path, buffers):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    counts = []
    for device, has_hook in itertools.product(("cpu", "meta"), (False, True)):
        model = blank(shard(network(device), "dp", 2))
        if has_hook:
            model.register_load_state_dict_pre_hook(lambda *_: None)
        with counted_runs() as runs:
            lazyload.load_into(model, path)
        counts.append(len(runs))
        assert_same(gathered(model), network().state_dict())
        torch.testing.assert_close(model(torch.ones(3, 6)), network()(torch.ones(3, 6)))

        model, mesh = nn.Module(), init_device_mesh("cpu", (2,))
        zeros = torch.zeros(7, 16, device=device)
        model.register_buffer("table", distribute_tensor(zeros, mesh, [Shard(0)]))
        lazyload.load_into(model, buffers)
        assert torch.equal(model.table.full_tensor(), network()[1].weight)
    return counts


def test_a_sharded_load_makes_few_runs_and_buffers_may_be_the_only_dtensors(tmp_path):
    path = save(network().state_dict(), tmp_path / "a.pt")
    buffers = save({"table": network()[1].weight.detach()}, tmp_path / "b.pt")
    for outcome in run_ranks(count_runs, path, buffers, size=2):
        assert outcome.error == ""
        assert outcome.value[::2] == [1, 1]
        assert max(outcome.value) <= 3


def fill_flat(rank, path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    lazyload.load_into(FullyShardedDataParallel(network(), device_id=torch.device("cpu")), path)


def test_the_first_fsdp_is_refused_with_the_way_out(tmp_path):
    for outcome in run_ranks(fill_flat, save(network().state_dict(), tmp_path / "a.pt"), size=2):
        assert "Call load_into before wrapping it" in outcome.error


def communicate(rank, path):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    whole, mesh = network()[0].weight.detach(), init_device_mesh("cpu", (2,))
    with lazyload.lazy_state_dict(path) as state:
        spread = distribute_tensor(state["0.weight"].clone(), mesh, [Shard(0)], src_data_rank=None)
        dist.all_reduce(state["0.weight"])
        assert torch.equal(state["0.weight"], 2 * whole)
    assert torch.equal(spread.full_tensor(), whole)

    model = blank(shard(network(), "dp", 2))
    with torch.no_grad():
        model(torch.ones(3, 6))
    lazyload.load_into(model, path)
    assert_same(gathered(model), network().state_dict())


def test_collectives_on_lazy_tensors_and_a_load_after_a_forward_pass(tmp_path):
    outcomes = run_ranks(communicate, save(network().state_dict(), tmp_path / "a.pt"), size=2)
    assert [outcome.error for outcome in outcomes] == ["", ""]
