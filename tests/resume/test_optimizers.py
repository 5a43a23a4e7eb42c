"""Optimizers and schedulers, against their own load_state_dict and the uninterrupted run."""

import copy
import inspect
import weakref
from functools import partial

import pytest
import torch
from support import refused, save, torch_load
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils
from trainers import (
    described,
    each_writer,
    needs_dcp,
    network,
    save_distributed,
    state_dicts,
    train,
)

import lazyload

ALL = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]
VARIANTS = [{}, {"momentum": 0.9}, {"amsgrad": True}, {"centered": True}, {"foreach": True}]
VARIANTS += [{"fused": True}, {"max_iter": 3}]
OPTIMIZERS = [
    pytest.param(partial(kind, lr=0.01, **options), id=f"{kind.__name__}-{'-'.join(options)}")
    for kind in ALL
    for options in VARIANTS
    if kind is not optim.SparseAdam and options.keys() <= inspect.signature(kind).parameters.keys()
]
needs_hooks = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch is too old")


def run(make=optim.AdamW, seed=0, steps=0, dtype=torch.float32, **options):
    model = network(seed, **options).to(dtype)
    optimizer = make(model.parameters())
    train(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


def assert_as_torch(optimizer, saved, path):
    """Loads both ways into the same optimizer."""
    lazyload.load_into(optimizer, path)
    ours = described(optimizer.state_dict())
    optimizer.load_state_dict(copy.deepcopy(saved))
    assert ours == described(optimizer.state_dict())


@each_writer
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_every_optimizer_goes_on_as_if_it_had_not_stopped(tmp_path, make, write):
    first, second = (run(make, seed, steps, bias=False) for seed, steps in [(0, 3), (1, 1)])
    path = write(state_dicts(first), tmp_path / "a")
    assert_as_torch(second["optimizer"], first["optimizer"].state_dict(), path)
    assert lazyload.load_into(second, path) == ([], [])
    assert train(*second.values()) == train(*first.values())


def test_sparse_adam(tmp_path):
    tables = [nn.Embedding(5, 3, sparse=True) for _ in range(2)]
    first, second = (optim.SparseAdam(list(table.parameters())) for table in tables)
    tables[0](torch.tensor([1, 3])).sum().backward()
    first.step()
    assert_as_torch(second, first.state_dict(), save(first.state_dict(), tmp_path / "a"))


@pytest.mark.parametrize("make", [optim.AdamW, optim.NAdam, optim.ASGD])
@pytest.mark.parametrize("flag", [None, "capturable", "fused"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_state_is_cast_as_torch_casts_it(tmp_path, make, flag, dtype):
    saved = run(make, steps=2)["optimizer"].state_dict()
    saved["param_groups"][0].update({flag: True} if flag else {})
    saved["state"][0].update(step=torch.tensor(2.0).double(), counts=[torch.arange(42).view(7, 6)])
    saved["state"][1]["step"] = 2  # as torch saved it before 1.12
    if flag and torch.__version__ < "2":
        saved["state"][0]["step"] = torch.tensor(2.0)
    saved["state"]["shared"] = {"step": torch.ones(3)}
    assert_as_torch(run(make, dtype=dtype)["optimizer"], saved, save(saved, tmp_path / "a"))


@each_writer
def test_an_optimizer_that_has_not_stepped(tmp_path, write):
    saved = run(partial(optim.SGD, lr=0.25))["optimizer"].state_dict()
    optimizer = run(partial(optim.SGD, lr=1, momentum=0.5), steps=1)["optimizer"]
    assert_as_torch(optimizer, saved, write(saved, tmp_path / "a"))


def test_no_second_copy_is_made(tmp_path, monkeypatch):
    path = save(state_dicts(run(steps=1)), tmp_path / "a", _use_new_zipfile_serialization=True)
    optimizer = run(steps=1, dtype=torch.float64)["optimizer"]
    old = [weakref.ref(state["exp_avg"]) for state in optimizer.state.values()]
    original, given = optim.Optimizer.load_state_dict, []

    def load_state_dict(self, saved):
        assert [each() for each in old] == [None] * 6
        given.extend(state["exp_avg"].data_ptr() for state in saved["state"].values())
        original(self, saved)

    monkeypatch.setattr(optim.Optimizer, "load_state_dict", load_state_dict)
    lazyload.load_into(optimizer, path)
    assert given == [state["exp_avg"].data_ptr() for state in optimizer.state.values()]


def test_state_has_its_parameters_memory_format(tmp_path):
    layers = [nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)]
    first, second = (optim.Adam(layer.parameters()) for layer in layers)
    layers[0](torch.rand(1, 3, 4, 4)).sum().backward()
    first.step()
    lazyload.load_into(second, save(first.state_dict(), tmp_path / "a"))
    assert second.state[layers[1].weight]["exp_avg"].stride() == layers[1].weight.stride()
    assert described(second.state_dict()) == described(first.state_dict())


def test_a_subclass_gets_the_saved_dtypes(tmp_path):
    class Precise(optim.AdamW):
        def load_state_dict(self, saved):
            self.given = saved

    saved = run(steps=2)["optimizer"].state_dict()
    optimizer = run(Precise, dtype=torch.bfloat16)["optimizer"]
    lazyload.load_into(optimizer, save(saved, tmp_path / "a"))
    assert described(optimizer.given) == described(saved)


@needs_hooks
def test_hooks_run_and_may_mend_the_groups(tmp_path):
    def drop_last(_, saved):
        (group,) = saved["param_groups"]
        state = {key: value for key, value in saved["state"].items() if key < 5}
        return {"state": state, "param_groups": [{**group, "params": group["params"][:5]}]}

    saved, calls = run(steps=2)["optimizer"].state_dict(), []
    optimizer = run(lambda parameters: optim.AdamW(list(parameters)[:5]))["optimizer"]
    optimizer.register_load_state_dict_pre_hook(drop_last)
    optimizer.register_load_state_dict_post_hook(calls.append)
    assert_as_torch(optimizer, saved, save(saved, tmp_path / "a"))
    assert calls == [optimizer] * 2


@needs_hooks
@pytest.mark.parametrize("names", ["saved", "own", "both", "reordered"])
def test_param_names(tmp_path, names):
    models = network(), network()
    lists = [list(model.named_parameters()) for model in models]
    given = [lists[0], lists[1][::-1] if names == "reordered" else lists[1]]
    for index, side in enumerate(("own", "saved")):
        given[index] = [p for _, p in given[index]] if names == side else given[index]
    first, second = map(optim.AdamW, given)
    train(models[0], first)
    path = save({"model": models[0].state_dict(), "optimizer": first.state_dict()}, tmp_path / "a")
    if names != "reordered":
        assert_as_torch(second, first.state_dict(), path)
    lazyload.load_into({"model": models[1], "optimizer": second}, path)
    assert train(models[1], second) == train(models[0], first)


def grouped(model, order=1):
    groups = [[p for p in model.parameters() if p.dim() == dim][::order] for dim in (1, 2)]
    settings = [{"params": groups[0], "lr": 0.1}, {"params": groups[1], "lr": 0.01}]
    return optim.AdamW(settings[::order])


@needs_dcp
@each_writer
@pytest.mark.parametrize("is_flat", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_state_by_name_fits_any_order(tmp_path, write, is_flat, is_compiled):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    models = [torch.compile(m, backend="eager") if is_compiled else m for m in map(network, (0, 1))]
    bare = [getattr(model, "_orig_mod", model) for model in models]
    first, second = grouped(models[0]), grouped(models[1], -1)
    train(bare[0], first)
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    named = get_optimizer_state_dict(models[0], first, options=options)
    path = write({"model": models[0].state_dict(), "optimizer": named}, tmp_path / "a")
    if is_flat:
        with refused("by name alone"):
            lazyload.load_into(second, path)
    lazyload.load_into({"model": models[1], "optimizer": second}, path)
    assert train(bare[1], second) == train(bare[0], first)


@needs_dcp
def test_names_that_only_one_side_has(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    first, second = network(0), network(1)
    saved = optim.Adagrad(first[:3].parameters())
    train(first, saved)
    path = save_distributed(dict(zip(("model", "opt"), get_state_dict(first, saved))), tmp_path)
    optimizer = optim.Adagrad(second[2:].parameters(), initial_accumulator_value=5)
    state = {"model": second, "opt": optimizer}
    with refused("unchanged", "opt.state.3.weight", "opt.state.0.bias"):
        lazyload.load_into(state, path)
    missing, unexpected = lazyload.load_into(state, path, strict=False)
    assert missing == ["opt.state.3.weight", "opt.state.3.bias"]
    assert unexpected == ["opt.state.0.weight", "opt.state.0.bias"]
    assert optimizer.state[second[3].bias]["sum"].tolist() == [5, 5]
    assert described(optimizer.state[second[2].bias]) == described(saved.state[first[2].bias])


@needs_dcp
def test_one_group_cannot_take_the_settings_of_two(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = network()
    path = save(
        dict(zip(("model", "optimizer"), get_state_dict(model, grouped(model)))), tmp_path / "a"
    )
    with refused("saved in different groups"):
        lazyload.load_into(run(), path)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda p: optim.AdamW(list(p)[:4]), "6 parameters in the checkpoint, 4 in the optimizer"),
        (lambda p: optim.AdamW([{"params": [each]} for each in p]), "1 parameter group"),
        (lambda p: optim.AdamW(list(p)[::-1]), r"state.0.exp_avg: shape \[7, 6\]"),
        (partial(optim.SGD, lr=1), "not from SGD"),
    ],
)
def test_another_optimizer_is_refused_before_anything_changes(tmp_path, make, cause):
    path = save({**state_dicts(run(steps=2)), "step": 2}, tmp_path / "a")
    state = {"step": 0, **run(make, seed=1, steps=1)}
    before = described(state_dicts(state))
    with refused(cause, "unchanged"):
        lazyload.load_into(state, path, strict=False)
    assert described(state_dicts(state)) == before


def test_an_optimizer_alone_finds_its_branch(tmp_path):
    first, second = (run(steps=steps)["optimizer"].state_dict() for steps in (1, 2))
    optimizer = run()["optimizer"]
    assert_as_torch(optimizer, first, save({"optimizer_states": [first]}, tmp_path / "a"))
    path = save({"optimizer_states": [first, second]}, tmp_path / "a")
    with refused("several optimizers", "optimizer_states.0, optimizer_states.1"):
        lazyload.load_into(optimizer, path)
    lazyload.load_into(optimizer, path, key="optimizer_states.1")
    assert described(optimizer.state_dict()) == described(second)
    with refused("no optimizer"):
        lazyload.load_into(optimizer, save(network().state_dict(), tmp_path / "a"))


def decay(step, rate):
    return rate**step


SCHEDULERS = {
    "step": lambda o: lr_scheduler.StepLR(o, 2),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 5, 5]),
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "partial": lambda o: lr_scheduler.LambdaLR(o, partial(decay, rate=0.9)),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.9),
    "constant": lr_scheduler.ConstantLR,
    "linear": lr_scheduler.LinearLR,
    "exponential": lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 20),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=3),
    "swa": lambda o: swa_utils.SWALR(o, 0.05),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [SCHEDULERS["milestones"](o), SCHEDULERS["exponential"](o)]
    ),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [SCHEDULERS["partial"](o), SCHEDULERS["milestones"](o)], [2]
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@each_writer
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_goes_on_as_if_it_had_not_stopped(tmp_path, name, write):
    first, second = (run(partial(optim.SGD, lr=0.1, momentum=0.9), seed) for seed in (0, 1))
    for state in (first, second):
        state["scheduler"] = SCHEDULERS[name](state["optimizer"])
    train(**first)
    lazyload.load_into(second, write(state_dicts(first), tmp_path / "a"))
    assert described(state_dicts(second)) == described(state_dicts(first))
    assert train(**second, steps=6) == train(**first, steps=6)


def test_a_scheduler_that_saved_its_method_as_torch_1_did(tmp_path):
    first, second = (SCHEDULERS["swa"](run()["optimizer"]) for _ in range(2))
    saved = {**first.state_dict(), "anneal_func": first.anneal_func, "last_epoch": 4}
    lazyload.load_into({"scheduler": second}, save({"scheduler": saved}, tmp_path / "a"))
    assert (second.last_epoch, second.anneal_func) == (4, first.anneal_func)


def test_another_scheduler_is_refused(tmp_path):
    saved = SCHEDULERS["step"](run()["optimizer"])
    path = save({"scheduler": saved.state_dict()}, tmp_path / "a")
    with refused("scheduler.T_max"):
        lazyload.load_into({"scheduler": SCHEDULERS["cosine"](run()["optimizer"])}, path)


@needs_dcp
@each_writer
def test_a_gradient_scaler(tmp_path, write):
    first, second = torch.amp.GradScaler("cpu", 8.0, growth_interval=3), torch.amp.GradScaler("cpu")
    disabled = torch.amp.GradScaler("cpu", enabled=False)
    path = write({"on": first.state_dict(), "off": disabled.state_dict()}, tmp_path / "a")
    lazyload.load_into({"on": second, "off": disabled}, path)
    assert second.state_dict() == first.state_dict()
    with refused("Missing from the checkpoint: off"):
        lazyload.load_into({"off": second}, path)


def test_a_rate_that_is_a_tensor(tmp_path):
    saved = run(steps=1)["optimizer"].state_dict()
    saved["param_groups"][0]["lr"] = torch.tensor(0.5)
    path = save(saved, tmp_path / "a")
    assert_as_torch(run()["optimizer"], torch_load(path), path)
