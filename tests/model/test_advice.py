"""An error suggests strict=False or a rename only if following it loses no weights."""

import pytest
import torch
from support import assert_same, module_of, random, refused, save
from torch import nn

import lazyload

BODY = {f"body.{n}.{kind}": (4, 4) for n in range(2) for kind in ("up", "down")}


def advice(tmp_path, saved, built):
    path = save({name: random(*shape) for name, shape in saved.items()}, tmp_path / "a.pt")
    with refused("does not match") as caught:
        lazyload.load_into(module_of({n: random(*shape) for n, shape in built.items()}), path)
    return str(caught.value).splitlines()[-1]


def under(prefix, shapes):
    return {prefix + name: shape for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("saved", "built"),
    [
        ({"out.w": (9, 4)}, {"head.w": (9, 4)}),
        ({f"expert{n}": (3, 4) for n in range(8)}, {"experts": (8, 3, 4)}),
        ({"qkv": (24, 4)}, {"q": (8, 4), "k": (8, 4), "v": (8, 4)}),
        ({"body.0.packed": (7,)}, {"body.0.gate": (40, 4)}),
        ({"body.0.up_scale": (1,)}, {}),
    ],
    ids=["renamed", "stacked", "split", "packed", "scaled"],
)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_nothing_is_advised_that_would_skip_saved_weights(tmp_path, saved, built, prefix):
    text = advice(tmp_path, under(prefix, {**BODY, **saved}), {**BODY, **built})
    assert "strict=False" not in text
    assert "rename=" not in text


@pytest.mark.parametrize(
    ("saved", "built"),
    [({}, {"head.w": (2, 4)}), ({"aux.w": (2, 4)}, {}), ({"lm.w": (90, 4)}, {"head.w": (2, 4)})],
)
def test_a_head_that_one_side_lacks_may_be_passed_over(tmp_path, saved, built):
    assert advice(tmp_path, {**BODY, **saved}, {**BODY, **built}).startswith("Pass strict=False")
    text = advice(tmp_path, under("module.", {**BODY, **saved}), {**BODY, **built})
    assert "rename={'^module\\\\.': ''}" in text
    assert "Then strict=False" in text


def test_only_the_last_layer_is_taken_for_a_head(tmp_path):
    saved = {**BODY, "head.w": (9, 4)}
    assert "exclude" in advice(tmp_path, saved, {**saved, "head.w": (2, 4)})
    assert "exclude" not in advice(tmp_path, saved, {**saved, "body.0.up": (5, 4)})


def test_no_rename_is_advised_that_unmatches_a_name_or_misfits(tmp_path):
    flat, head = dict.fromkeys("abc", (4, 4)), {"head": (30, 3)}
    assert "rename=" not in advice(tmp_path, {**flat, **head}, {**under("net.", flat), **head})
    assert "rename=" not in advice(tmp_path, BODY, under("net.", dict.fromkeys(BODY, (5, 4))))


def test_a_state_whose_model_has_another_key_is_not_advised_to_skip_it(tmp_path):
    model = nn.Linear(2, 2)
    path = save({"state_dict": model.state_dict(), "step": 1}, tmp_path / "a.pt")
    with refused("under other names") as caught:
        lazyload.load_into({"model": model, "step": 0}, path)
    assert "strict=False" not in str(caught.value)
    with refused("Pass strict=False"):
        lazyload.load_into({"state_dict": model, "ema": nn.Linear(2, 2)}, path)


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count, "sum": torch.ones(1)}

    def set_extra_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("is_saved_wrapped", [False, True])
def test_a_layer_called_module_stays_apart_from_the_wrappers(tmp_path, is_saved_wrapped):
    def build():
        model = nn.Linear(2, 2)
        model.module = Counting(2, 2)
        return model

    saved, model = build(), build()
    saved.module.count = 3
    state = (nn.DataParallel(saved) if is_saved_wrapped else saved).state_dict()
    lazyload.load_into(nn.DataParallel(model), save(state, tmp_path / "a.pt"))
    assert_same(dict(model.named_parameters()), dict(saved.named_parameters()))
    assert model.module.count == 3
