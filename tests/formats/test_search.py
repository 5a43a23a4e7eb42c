"""Finding the weights in a payload, without a key."""

import pytest
import torch
from support import assert_same, load, random, refused, save

import lazyload


def weights():
    return {"a.weight": random(2, 2), "a.bias": random(2)}


def adam():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def flat(prefix, tensors):
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


RANDOM = {"torch": torch.get_rng_state(), "cuda": [torch.zeros(16, dtype=torch.uint8)]}
FOUND = {
    "composer": lambda w: {"state": {"model": w, "optimizers": {"A": adam()}}, "rng": [RANDOM]},
    "alone": lambda w: {"app": {"model": w}},
    "deep": lambda w: {"a": {"b": {"state_dict": w, "opt": adam()}}, "step": torch.tensor(1)},
    "beside an average": lambda w: {"state": {"ema": weights(), "model": w}},
    "empty wrapper": lambda w: {"model": None, "ema": w},
    "any name": lambda w: {"net": w, "opt_g": adam(), "loss": torch.tensor(0.5)},
    "with a schedule": lambda w: {"net": w, "optim": adam(), "scheduler": {"lr": random(3)}},
    "unnamed random state": lambda w: {"net": w, "seeds": RANDOM},
    "pair": lambda w: (w, adam()),
    "inside a wrapper": lambda w: {"state_dict": {"model": w, "optimizer": adam()}},
    "bare inside a wrapper": lambda w: {"model": {**w, "optimizer": adam()}},
    "train_state": lambda w: {"train_state": {"model": w, "optimizer": adam()}, "rng": RANDOM},
    "bare": lambda w: {**w, "adam": adam()},
    "bare beside a trainer": lambda w: {**w, "trainer": {"optimizer": adam()}},
    "joined keys": lambda w: {**w, "optimizer.state.0.exp_avg": random(2)},
}


@pytest.mark.parametrize("case", FOUND)
def test_the_weights_are_found_at_any_depth(tmp_path, case):
    expected = weights()
    path = save(FOUND[case](expected), tmp_path / "a.pt")
    assert_same(load(path), expected)
    assert_same(load(lazyload.convert(path, tmp_path / "out")[0]), expected)


@pytest.mark.parametrize("other", ["critic", "sampler", "scheduler"])
def test_branches_without_training_state_are_all_weights(tmp_path, other):
    first, second = weights(), weights()
    path = save({"net": first, other: second, "model": None}, tmp_path / "a.pt")
    assert_same(load(path), {**flat("net", first), **flat(other, second)})


def test_names_that_only_look_like_a_wrapper_or_like_state_are_kept(tmp_path):
    inner, head = weights(), weights()
    path = save({"llm": {"model": inner, "head": head}}, tmp_path / "a.pt")
    assert_same(load(path), {**flat("llm.model", inner), **flat("llm.head", head)})
    assert_same(load(save({"model": {"module": inner}}, path)), flat("module", inner))
    assert_same(load(save({"net": inner, "epoch": 3}, path)), flat("net", inner))
    buffers = {**inner, "rng_state": torch.get_rng_state(), "state.exp": random(2)}
    assert_same(load(save(buffers, path)), buffers)


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (lambda a, b: {"net": a, "ema": b, "optimizer": adam()}, ["net", "ema"]),
        (
            lambda a, b: {"g": {"model": a, "opt": adam()}, "d": {"model": b, "opt": adam()}},
            ["g.model", "d.model"],
        ),
        (lambda a, b: {"module": {"g": a, "d": b, "optim": adam()}}, ["module.g", "module.d"]),
    ],
)
def test_two_readings_are_both_named(tmp_path, make, keys):
    both = weights(), weights()
    path = save(make(*both), tmp_path / "a.pt")
    with refused(*(f"key='{key}'" for key in keys)):
        load(path)
    for key, expected in zip(keys, both):
        assert_same(load(path, key=key), expected)


def test_a_key_chooses_in_a_file_with_transformers_name(tmp_path):
    expected = weights()
    save({"net": expected, "optimizer": adam()}, tmp_path / "pytorch_model.bin")
    for key in (None, "net"):
        assert_same(load(tmp_path, key=key), expected)
    assert "optimizer.state.0.exp_avg" in load(tmp_path, key="")


@pytest.mark.parametrize("make", [adam, lambda: {"state_dict": adam()}, lambda: RANDOM])
def test_training_state_alone_is_no_weights(tmp_path, make):
    path = save(make(), tmp_path / "a.pt")
    with refused("only training state", 'key=""'):
        load(path)
    stored = load(path, key="")
    assert_same(load(lazyload.convert(path, tmp_path / "out", key="")[0]), stored)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "last.pt"])
def test_placeholders_are_refused_even_among_whole_tensors(tmp_path, name):
    stored = {**weights(), "embed.weight": torch.empty(0)}
    save(stored, tmp_path / "in" / name)
    with refused("empty placeholders for.*embed.weight", "ZeRO-3"):
        load(tmp_path / "in")
    with refused("empty placeholders"):
        lazyload.convert(tmp_path / "in", tmp_path / "out")
    assert_same(load(tmp_path / "in", key=""), stored)


@pytest.mark.parametrize(
    "empty",
    [
        {"b.bias": torch.empty(0), "b._extra_state": torch.empty(0, dtype=torch.uint8)},
        {"conv.weight": torch.empty(0, 3), "norm.weight": torch.empty(0)},
        {"b.weight": torch.empty(0), "b.qweight": torch.ones(2, 2, dtype=torch.int32)},
    ],
)
def test_a_model_may_hold_empty_tensors(tmp_path, empty):
    stored = {**weights(), **empty}
    assert_same(load(save(stored, tmp_path / "a.pt")), stored)


def test_empty_tensors_of_other_names_are_placeholders_only_if_they_are_many(tmp_path):
    few = {"boxes": torch.empty(0), "scores": torch.empty(0), "loss": torch.ones(())}
    assert_same(load(save(few, tmp_path / "a.pt")), few)
    with refused("empty placeholders", "ZeRO-3"):
        load(save({f"layers.{n}.kernel": torch.empty(0) for n in range(8)}, tmp_path / "b.pt"))
