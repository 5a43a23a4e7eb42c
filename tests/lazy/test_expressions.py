"""Lazy tensors are turned into expressions and back, as `save` does with a framework's mappings."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from support import assert_same, cut, needs_lazy_tensors, random, save, save_shards

import lazyload
from lazyload import Split
from lazyload.core.expression import pieces_of
from lazyload.lazy.expressions import (
    expression_of,
    hold_before_replacing,
    lazy_tensors,
    read_options_of,
    real_of,
)


def through_an_expression(lazy):
    expression = expression_of(lazy)
    assert expression is not None and expression.shape == lazy.shape
    return real_of(lazy_tensors({"a": expression})["a"])


def opened(folder, tensors, axis):
    """Lazy, and joined from two shards along an axis unless that is None."""
    if axis is None:
        return lazyload.lazy_state_dict(save(tensors, folder / "a.pt"))
    axes = {name: axis % tensor.dim() for name, tensor in tensors.items()}
    shards = [{n: cut(t, rank, 2, axes[n], (1,)) for n, t in tensors.items()} for rank in range(2)]
    rules = {name: Split(own) for name, own in axes.items()}
    return lazyload.lazy_state_dict(save_shards(folder / "b", shards), world_size=1, rules=rules)


# An operation's class and arguments, its sources' shapes (a list for a ModuleList), its targets.
MAPPINGS = [
    ("Chunk", (1,), {"a": (4, 8)}, "xy"),
    ("Split", (0,), {"a": (8, 6)}, "xy"),
    ("Concatenate", (1,), {"a": (2, 4, 6), "b": (2, 4, 6)}, "x"),
    ("Interleave", (0,), {"a": (12, 4)}, "x"),
    ("Interleave", (2,), {"a": (2, 4, 12)}, "x"),
    ("MergeModulelist", (0,), {"a*": [(4, 6)] * 3}, "x"),
    ("Transpose", (1, 2), {"a": (2, 4, 6)}, "x"),
    ("Conv3dToLinear", (4, (2, 3, 2)), {"a": (6, 4, 2, 3, 2)}, "x"),
    ("PermuteForRope", (), {"a": (24, 6)}, "x"),
    ("PermuteForRope", (), {"a": (24,)}, "x"),
    ("VisionUnfuseAndPermuteForRope", (0, ["x", "y"]), {"a": (72, 6)}, "xyz"),
    ("ErnieFuseAndSplitTextVisionExperts", (), {"a*": [(4, 6)] * 4, "b*": [(4, 6)] * 4}, "xy"),
    ("Inkling2LoopMergeMessageQueries", (), {"a": (4, 6), "b": (4, 6)}, "x"),
]


@needs_lazy_tensors
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize(("kind", "arguments", "shapes", "targets"), MAPPINGS)
def test_the_mappings_of_transformers_stay_lazy(tmp_path, axis, kind, arguments, shapes, targets):
    forward = getattr(pytest.importorskip("transformers.core_model_loading"), kind)(*arguments)
    settings = {
        "config": SimpleNamespace(num_attention_heads=3),
        "model": SimpleNamespace(get_parameter=lambda _: torch.empty(4)),
        "full_layer_name": "x",
    }
    steps = [(forward, list(shapes), list(targets)), (forward.reverse_op, [*targets], [*shapes])]
    lists = {name: own if type(own) is list else [own] for name, own in shapes.items()}
    eager = {name: [random(*shape) for shape in own] for name, own in lists.items()}
    flat = {f"{name[0]}{n}": own for name in eager for n, own in enumerate(eager[name])}
    state = opened(tmp_path, flat, axis)
    lazy = {name: [state[f"{name[0]}{n}"] for n in range(len(eager[name]))] for name in eager}
    for operation, sources, results in steps:
        eager, lazy = (
            operation.convert(side, source_patterns=sources, target_patterns=results, **settings)
            for side in (eager, lazy)
        )
        assert_same({name: through_an_expression(own) for name, own in lazy.items()}, dict(eager))
        eager, lazy = ({name: [own] for name, own in side.items()} for side in (eager, lazy))


@needs_lazy_tensors
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_metas_row_order_takes_a_few_pieces_for_each_head(tmp_path, axis):
    def permuted(weight):
        return weight.view(4, 8, 2, 64).transpose(1, 2).reshape(64, 64)

    weight = random(64, 64)
    lazy = permuted(opened(tmp_path, {"w": weight}, axis)["w"])
    assert len(pieces_of(expression_of(lazy))) <= 16
    for rows in (slice(None), slice(16, 48), slice(3, 29), slice(1, None, 3)):
        assert torch.equal(through_an_expression(lazy[rows]), permuted(weight)[rows])


@needs_lazy_tensors
def test_padding_with_zeros_stays_lazy(tmp_path):
    def padded(weight):
        return torch.cat([weight, weight.new_zeros(3, *weight.shape[1:])])

    weight = random(4, 6)
    lazy = lazy_tensors({"w": expression_of(opened(tmp_path, {"w": weight}, 0)["w"])})["w"]
    assert torch.equal(through_an_expression(padded(lazy)), padded(weight))


@needs_lazy_tensors
def test_a_tensor_that_was_written_has_values_and_no_expression(tmp_path):
    weight = random(4, 6)
    lazy = lazyload.load(save({"w": weight}, tmp_path / "a.pt"))["w"]
    column = lazy[:, 1]
    assert torch.equal(through_an_expression(torch.nn.Parameter(column)), weight[:, 1])
    lazy.mul_(torch.tensor(2))
    assert expression_of(column) is None
    assert torch.equal(real_of(column), weight[:, 1] * 2)


def test_a_plain_tensor_is_its_own_values():
    tensor = random(3)
    assert expression_of(tensor) is None and real_of(tensor) is tensor


@needs_lazy_tensors
def test_the_options_are_those_of_the_sources(tmp_path):
    path = save({"w": random(4, 6)}, tmp_path / "a.pt")
    unchecked = lazyload.load(path, verify=False, io="pread")["w"]
    options = read_options_of([random(2), unchecked.t()])
    assert (options.verify, options.io) == (False, "pread")
    assert read_options_of([unchecked, lazyload.load(path)["w"]]).verify


@needs_lazy_tensors
@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize("call", [lazyload.load, lazyload.lazy_state_dict])
def test_held_tensors_outlive_their_file(tmp_path, call, is_folder):
    old, folder = {"a": random(4, 6), "b": random(8)}, tmp_path / "model"
    folder.mkdir()
    path = save(old, folder / "a.pt")
    (tmp_path / "link").symlink_to(folder)
    state = call(tmp_path / "link/a.pt")
    assert torch.equal(real_of(state["a"]), old["a"])
    hold_before_replacing([folder if is_folder else path])
    if is_folder:
        shutil.rmtree(folder)
    else:
        os.replace(save({"a": random(9)}, tmp_path / "new.pt"), path)
    assert_same({name: real_of(lazy) for name, lazy in state.items()}, old)
