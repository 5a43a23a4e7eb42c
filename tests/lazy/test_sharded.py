"""DTensors under tensor parallelism, which runs on the CPU in every torch with lazy tensors."""

import torch
import torch.distributed as dist
from ranks import run_ranks
from support import assert_same, needs_lazy_tensors, save
from torch import nn

import lazyload


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 3))


def load_shards(rank, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    expected, inputs, mesh = network(0), torch.ones(2, 6), init_device_mesh("cpu", (2,))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    models = [parallel.parallelize_module(network(seed), mesh, plan) for seed in (1, 2)]
    lazyload.load_into(models[0], path)
    with lazyload.lazy_state_dict(path) as state:
        models[1].load_state_dict(state)
        row = state["0.weight"][1]
        dist.all_reduce(state["0.weight"])
        assert torch.equal(row, 2 * expected[0].weight[1])
    for model in models:
        assert_same(
            {n: t.full_tensor() for n, t in model.state_dict().items()}, expected.state_dict()
        )
        torch.testing.assert_close(model(inputs) + 0, expected(inputs))


@needs_lazy_tensors
def test_each_rank_takes_its_shard(tmp_path):
    outcomes = run_ranks(load_shards, save(network(0).state_dict(), tmp_path / "a.pt"), size=2)
    assert [outcome.error for outcome in outcomes] == ["", ""]
