"""Ranks save together. The answer is what torch's own collectives gather."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import load_file
from support import assert_same, load, random
from torch import nn
from trainers import described, needs_dcp, network, state_dicts, train

import lazyload
from lazyload.conversion.work_folder import WorkFolder

pytestmark = needs_dcp


def gathered(tree):
    from torch.distributed.tensor import DTensor
    from torch.utils._pytree import tree_map_only

    return tree_map_only(DTensor, DTensor.full_tensor, tree)


def values_of(function, *arguments, size):
    outcomes = run_ranks(function, *arguments, size=size)
    assert [outcome.error for outcome in outcomes] == [""] * size
    return [outcome.value for outcome in outcomes]


def sharded_run(seed):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network(seed), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def whole_state(run):
    state = state_dicts(run)
    return described({**state, **gathered({key: state[key] for key in ("model", "optimizer")})})


def train_and_save(rank, path):
    run = sharded_run(0)
    for _ in range(3):  # it holds no DTensor yet, but all ranks will call
        dist.barrier()
        lazyload.save(run["optimizer"], path)
    train(**run)
    assert lazyload.save(run, path) == [path]
    assert os.listdir(path.parent) == [path.name]
    return whole_state(run), train(**run)


def resume(rank, path):
    run = sharded_run(1)
    lazyload.load_into(run, path)
    return whole_state(run), train(**run)


def test_a_run_that_three_ranks_saved_resumes_on_two_and_on_one(tmp_path):
    path = tmp_path / "run.pt"
    state, losses = values_of(train_and_save, path, size=3)[0]
    assert described(torch.load(path, weights_only=True)) == state
    for size in (2, 1):
        resumed, later = values_of(resume, path, size=size)[0]
        assert resumed == state
        assert later == pytest.approx(losses, rel=1e-4)


def on_meshes(rank, root):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    choices, state = [Replicate(), Shard(0), Shard(1)], {"plain": random(5)}
    for shape in [(7, 5), (1, 3), (300, 260), (0, 2)]:
        for first in choices:
            state[f"{shape} tp {first}"] = distribute_tensor(random(*shape), mesh["tp"], [first])
            for second in choices:
                placed = distribute_tensor(random(*shape), mesh, [first, second])
                state[f"{shape} {first} {second}"] = placed
    both = nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 6))
    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    fully_shard(parallel.parallelize_module(both, mesh["tp"], plan), mesh=mesh["dp"])
    state.update(both.state_dict(prefix="2-D."))
    state.update(fully_shard(network(), mesh=mesh).state_dict(prefix="HSDP."))
    state = state if rank % 2 else dict(reversed(state.items()))  # as a set's order may differ
    expected = gathered(dict(sorted(state.items())))

    def forbidden(*_, **__):
        raise AssertionError("a collective")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("full_tensor", "redistribute"):
            patch.setattr(type(state["2-D.0.weight"]), name, forbidden)
        lazyload.save(state, root / "a.pt")
        lazyload.save(state, root / "folder", max_shard_size="200KB", dtype="float32")
    assert_same(torch.load(root / "a.pt"), expected)
    assert_same(load(root / "a.pt", 0, key="", concurrency=None), expected)
    wide = {name: tensor.float() for name, tensor in expected.items()}
    assert_same(load(root / "folder", 0, concurrency=None), wide)

    # The group is as large as the mesh, but leads across meshes that hold other values.
    own = distribute_tensor(torch.full((2,), rank // 2), mesh["tp"], [Replicate()])
    with pytest.raises(lazyload.CheckpointError, match="other values"):
        lazyload.save({"w": own}, root / f"{rank % 2}.pt", group=mesh["dp"].get_group())
    dist.barrier()  # or rank 0 might end, with the store, before the other group has begun


def test_any_placement_on_a_mesh_of_two_dimensions(tmp_path):
    values_of(on_meshes, tmp_path, size=4)


def failures(rank, root):
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    mesh = dist.init_device_mesh("cpu", (2,))
    sharded = distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])
    large = distribute_tensor(torch.tensor([1.0, 1e9]), mesh, [Shard(0)])
    alone = [dist.new_group([each]) for each in range(2)][rank]
    path = root / "a.pt"
    lazyload.save({"w": sharded}, path)
    cases = {
        "step.*0 on rank 0, 1 on rank 1": ({"w": sharded, "step": rank}, path, {}),
        r"extra.*missing on rank 0, float32\[2\]": (
            {"w": sharded, **({"extra": torch.ones(2)} if rank else {})},
            path,
            {},
        ),
        "order.*a list of 200": ({"w": sharded, "order": [rank] * 200}, path, {}),
        "other values for.*rng": ({"w": sharded, "rng": torch.tensor([rank])}, path, {}),
        "dtype: None on rank 0": ({"w": sharded}, path, {"dtype": "half" if rank else None}),
        "rank 1: .*'odd' is a": ({"odd": object() if rank else 0, "w": sharded}, path, {}),
        "rank 1: .*not the place": ({"w": sharded}, root / f"host{rank}" / "a.pt", {}),
        "rank 1: .*overflow": ({"w": large}, path, {"dtype": "float16"}),
        "partial sum": ({"w": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, path, {}),
        "covers its device mesh": ({"w": sharded}, root / f"{rank}.pt", {"group": alone}),
    }
    for phrase, (state, to, options) in cases.items():
        with pytest.raises(lazyload.CheckpointError, match=f"(?s){phrase}"):
            lazyload.save(state, to, **options)
        dist.barrier()
        assert os.listdir(root) == ["a.pt"], phrase
        assert torch.load(path)["w"].tolist() == list(range(6))
        dist.barrier()


def test_a_failure_reaches_all_ranks_and_leaves_the_earlier_file(tmp_path):
    values_of(failures, tmp_path, size=2)


def one_dies(rank, path):
    state = sharded_run(0)["model"]
    lazyload.save(state, path)
    if rank == 1:
        time.sleep(0.5)
        os._exit(0)
    lazyload.save(state, path, timeout=2)


def test_a_rank_that_never_comes_is_named(tmp_path):
    first, _ = run_ranks(one_dies, tmp_path / "a.safetensors", size=2)
    assert "rank 1 did not arrive" in first.error
    assert "concurrency" not in first.error
    assert_same(load_file(tmp_path / "a.safetensors"), network().state_dict())


def behind_a_stopped_process(rank, path):
    lazyload.save({"w": torch.ones(2)}, path, group=dist.group.WORLD, timeout=2)


def test_a_rank_that_waits_for_the_work_folder_times_out(tmp_path):
    with WorkFolder(tmp_path / ".lazyload-unfinished").mutex():
        _, second = run_ranks(behind_a_stopped_process, tmp_path, size=2, silent=[0], seconds=60)
    assert "rank 0 made no progress" in second.error


def replicas(rank, path):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(network(), nn.BatchNorm1d(2)))
    model(torch.full((4, 6), float(rank)))
    lazyload.save(model, path, group=dist.group.WORLD)
    return {name: tensor.tolist() for name, tensor in model.module.state_dict().items()}


def test_replicas_share_the_work_and_the_first_ranks_buffers_count(tmp_path):
    first, second = run_ranks(replicas, tmp_path / "a.safetensors", size=2)
    saved = {name: t.tolist() for name, t in load_file(tmp_path / "a.safetensors").items()}
    assert saved == first.value != second.value
    assert "running_mean" in first.log
