"""A sharded run that is saved on two ranks, and resumed on one, two, three and four."""

import pytest
import torch
from ranks import run_ranks
from support import bytes_read, save
from trainers import described, needs_dcp, network, save_distributed, state_dicts, train

import lazyload

pytestmark = needs_dcp
SAVED_RANKS = 2
FORMS = ("by-index.pt", "by-name.pt", "by-index", "by-name")


def sharded_run(seed, make=torch.optim.AdamW, device="cpu"):
    """Four ranks make a 2-D mesh. The last layer's two rows leave the third rank with nothing."""
    from torch.distributed import fsdp, get_world_size, init_device_mesh

    ranks = get_world_size()
    shape, names = ((2, 2), ("replicas", "shards")) if ranks == 4 else ((ranks,), None)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    model = fsdp.fully_shard(network(seed, device), mesh=mesh)
    optimizer = make(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def gathered(state):
    from torch.distributed.tensor import DTensor
    from torch.utils._pytree import tree_map_only

    return {
        key: value if key == "scheduler" else tree_map_only(DTensor, DTensor.full_tensor, value)
        for key, value in state.items()
    }


def train_and_save(rank, root):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    run = sharded_run(0)
    train(**run)
    by_index = state_dicts(run)
    by_name = {**by_index, "optimizer": get_optimizer_state_dict(run["model"], run["optimizer"])}
    for form, state in {"by-index": by_index, "by-name": by_name}.items():
        whole = gathered(state)
        if rank == 0:
            save(whole, root / f"{form}.pt")
        save_distributed(state, root / form)
    return described(gathered(by_index)), train(**run, steps=5)


def resume(rank, root):
    results = []
    for form, device in zip(FORMS, ("cpu", "meta", "meta", "cpu")):
        run = sharded_run(1, device=device)
        lazyload.load_into(run, root / form)
        for parameter, state in run["optimizer"].state.items():
            assert state["exp_avg"].placements == parameter.placements
        results.append((described(gathered(state_dicts(run))), train(**run, steps=5)))
    return results


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    outcomes = run_ranks(train_and_save, root, size=SAVED_RANKS)
    assert [outcome.error for outcome in outcomes] == [""] * SAVED_RANKS
    return root, *outcomes[0].value


@pytest.mark.parametrize("ranks", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_a_run_resumes_on_any_number_of_ranks(saved, ranks):
    root, state, losses = saved
    for outcome in run_ranks(resume, root, size=ranks):
        assert (outcome.error, outcome.log) == ("", "")
        for found, later in outcome.value:
            assert found == state
            assert later == (losses if ranks == SAVED_RANKS else pytest.approx(losses, rel=1e-3))


class Factored(torch.optim.Optimizer):
    """Its state has another shape than its parameter."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        loss = closure()
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            scale = state.get("scale", parameter.grad.new_ones([1] * parameter.dim()))
            state["scale"] = scale * 2
            parameter.data.sub_(parameter.grad / state["scale"])
        return loss


def other_kinds_of_state(root):
    for make in (Factored, torch.optim.NAdam, torch.optim.Adagrad):
        first, second = sharded_run(0, make), sharded_run(1, make)
        train(**first)
        lazyload.load_into(second, save_distributed(state_dicts(first), root / make.__name__))
        assert train(**second) == train(**first), make


def a_rank_reads_only_its_own_shards(root):
    from torch.distributed import fsdp, get_rank

    model = fsdp.fully_shard(torch.nn.Linear(2048, 2048, bias=False))
    optimizer = torch.optim.SGD(model.parameters())
    state = {**optimizer.state_dict(), "state": {0: {"momentum_buffer": torch.ones(2048, 2048)}}}
    path = save(state, root / f"{get_rank()}.pt")
    before = bytes_read()
    lazyload.load_into(optimizer, path, io="pread")
    assert 8 << 20 <= bytes_read() - before < 9 << 20


def one_ranks_fault_leaves_every_rank_unchanged(root):
    run = {**sharded_run(1), **({"epoch": 0} if torch.distributed.get_rank() else {})}
    before = described(gathered(state_dicts(run)))
    with pytest.raises(lazyload.CheckpointError, match="epoch"):
        lazyload.load_into(run, root / "by-name")
    assert described(gathered(state_dicts(run))) == before


def check_in_one_group(rank, root):
    other_kinds_of_state(root)
    a_rank_reads_only_its_own_shards(root)
    one_ranks_fault_leaves_every_rank_unchanged(root)


def test_other_optimizers_the_bytes_read_and_a_fault(saved):
    outcomes = run_ranks(check_in_one_group, saved[0], size=2)
    assert [outcome.error for outcome in outcomes] == [""] * 2
