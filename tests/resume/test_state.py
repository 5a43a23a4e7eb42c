"""A dict of modules, tensors, plain values and other objects."""

import argparse
import random

import numpy
import pytest
import torch
from support import (
    assert_same,
    flip_byte_of,
    glm_rank,
    module_of,
    refused,
    save,
    save_glm,
    whole_glm,
)
from torch import nn, optim
from trainers import described, each_writer, network, state_dicts, train

import lazyload


class Average:
    def __init__(self, value):
        self.state = {"shadow": [torch.full((2, 3), value)], "by_step": {int(value): value}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@each_writer
def test_every_kind_of_value(tmp_path, write):
    first, second = network(0), network(1)
    plain = {"step": 7, "best": {"loss": [0.5, 0.25]}, "python": random.getstate(), "none": {}}
    saved = {
        "nets": [first.state_dict(), first[0].state_dict()],
        "average": Average(2.0).state_dict(),
        "rng": {"torch": torch.get_rng_state(), "numpy": numpy.random.get_state()},
        "later": torch.arange(3),
        "unasked": torch.ones(1),
        **plain,
    }
    rng = torch.zeros_like(saved["rng"]["torch"])
    state = {"nets": [second, nn.Linear(6, 7)], "average": Average(1.0), "later": None}
    state.update(rng={"torch": rng, "numpy": None}, step=0, best={}, python=None, none={})
    assert lazyload.load_into(state, write(saved, tmp_path / "a")) == ([], [])
    assert described([net.state_dict() for net in state["nets"]]) == described(saved["nets"])
    assert described(state["average"].state) == described(saved["average"])
    assert described({key: state[key] for key in plain}) == described(plain)
    assert described([rng, state["later"]]) == described([saved["rng"]["torch"], saved["later"]])
    numpy.random.set_state(state["rng"]["numpy"])
    assert state["rng"]["numpy"][1].tolist() == saved["rng"]["numpy"][1].tolist()


@each_writer
def test_key_names_the_branch_that_holds_the_state(tmp_path, write):
    path = write({"app": {"net": network().state_dict(), "step": 3}}, tmp_path / "a")
    state = {"net": network(1), "step": 0}
    lazyload.load_into(state, path, key="app")
    assert state["step"] == 3
    assert_same(state["net"].state_dict(), network().state_dict())


def test_a_flat_dict_of_tensors(tmp_path):
    from safetensors.torch import save_file

    save_file(network().state_dict(), tmp_path / "a.safetensors")
    model = network(1)
    lazyload.load_into(model.state_dict(), tmp_path / "a.safetensors")
    assert_same(model.state_dict(), network().state_dict())


def test_one_tensor_under_two_keys_gets_both_values(tmp_path):
    state = dict.fromkeys("ab", torch.zeros(2))
    saved = {"a": torch.ones(2), "b": torch.arange(2.0)}
    lazyload.load_into(state, save(saved, tmp_path / "a"))
    assert_same(state, saved)


def test_the_optimizer_follows_a_model_off_the_meta_device(tmp_path):
    first, second = network(), network(device="meta")
    runs = [
        {"model": model, "optimizer": optim.AdamW(model.parameters())} for model in (first, second)
    ]
    train(*runs[0].values())
    path = save({**state_dicts(runs[0]), "seen": torch.ones(1)}, tmp_path / "a")
    with refused("on the meta device"):
        lazyload.load_into(runs[1]["optimizer"], path)
    seen = torch.zeros(1)
    lazyload.load_into({**runs[1], "seen": seen}, path, device="cpu", dtype=torch.float64)
    assert described(seen) == described(torch.ones(1))
    first.double()
    runs[0]["optimizer"].load_state_dict(runs[0]["optimizer"].state_dict())
    assert train(*runs[1].values()) == train(*runs[0].values())


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"epoch": 0}, "Missing from the checkpoint: epoch"),
        ({"ema": nn.Linear(1, 1)}, "Missing from the checkpoint: ema"),
        ({"other": nn.Linear(1, 1)}, "under 'other'"),
        ({"seen": torch.zeros(3)}, r"seen: shape \[2\]"),
        ({"args": None}, "'args' is an object of argparse.Namespace"),
    ],
)
def test_a_fault_in_the_last_value_changes_nothing(tmp_path, last, cause):
    saved = {"model": network().state_dict(), "step": 7, "seen": torch.ones(2)}
    saved.update(other=nn.Linear(2, 2).state_dict(), args=argparse.Namespace())
    state = {"model": network(1), "step": 0, **last}
    before = described(state_dicts(state))
    with refused(cause):
        lazyload.load_into(state, save(saved, tmp_path / "a"))
    assert described(state_dicts(state)) == before


def test_without_strict_the_rest_is_reported(tmp_path, caplog):
    state = {"model": network(1)[:3], "epoch": 1, "step": 0}
    path = save({"model": network().state_dict(), "step": 7}, tmp_path / "a")
    report = lazyload.load_into(state, path, strict=False)
    assert report == (["epoch"], ["model.3.weight", "model.3.bias"])
    assert (state["epoch"], state["step"]) == (1, 7)
    assert "left as they were: epoch" in caplog.text


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"a": {"rng": torch.Generator()}}, "'a.rng' is a Generator"),
        ({"a": (torch.ones(1), 0)}, "'a.1' is in a tuple"),
        ([nn.Linear(1, 1)], "not list"),
    ],
)
def test_what_cannot_be_restored_is_named(tmp_path, state, cause):
    with pytest.raises(ValueError, match=cause):
        lazyload.load_into(state, save({"a": (torch.ones(1), 1)}, tmp_path / "a"))


def test_damaged_optimizer_state_is_noticed(tmp_path):
    model = network()
    optimizer = optim.AdamW(model.parameters())
    train(model, optimizer)
    path = save(optimizer.state_dict(), tmp_path / "a")
    flip_byte_of(path, optimizer.state[model[2].weight]["exp_avg"])
    with refused("state.2.exp_avg", "partly overwritten"):
        lazyload.load_into(optimizer, path)


def test_only_weights_are_resharded(tmp_path):
    whole = whole_glm()
    root = save_glm(tmp_path, whole, 2, iteration=9, seen=torch.ones(2))
    for rank, degree in [(1, 2), (3, 4)]:
        expected = glm_rank(whole, rank, degree)
        model = module_of({name: torch.zeros_like(t) for name, t in expected.items()})
        state = {"module": model, "iteration": 0}
        lazyload.load_into(state, root, rank, world_size=degree)
        assert_same(model.state_dict(), expected)
        assert state["iteration"] == 9
    with refused("only a module's weights can be resharded", "'seen'"):
        lazyload.load_into({"seen": None}, root, 0, world_size=4)


def test_a_plain_value_keeps_nothing_of_the_one_it_replaces(tmp_path):
    saved = {"metrics": {"1": 0.5}, "history": [1]}
    torch.save(saved, tmp_path / "a.pt")
    state = {"metrics": {1: 0.0, "stale": {}}, "history": [0, {}]}
    lazyload.load_into(state, tmp_path / "a.pt")
    assert state == saved
