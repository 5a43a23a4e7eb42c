"""Arithmetic among lazy tensors reads nothing, and gives the bits of eager torch."""

import gc
import itertools
import os

import numpy as np
import pytest
import torch
from programs import Double
from support import flip_byte_of, needs_lazy_tensors, random, raw_bytes, refused, save
from torch import nn

import lazyload
from lazyload.core.expression import views_of
from lazyload.lazy.expressions import expression_of, real_of

pytestmark = needs_lazy_tensors
DTYPES = ["float16", "bfloat16", "float32", "float64", "int64", "int8", "bool"]
FORMULAS = [
    *(form.replace("?", sign) for form in ("a ? b", "a ? 0.3", "0.3 ? a") for sign in "+-*/"),
    *(f"torch.{name}(0.3, a)" for name in ("add", "sub", "mul", "div")),
    *("a / 3", "7 - a", "-a", "a * -0.0", "a * np.float64(0.1)", "sum([a, b, a]) / 3"),
    *(f"a.clone().{name}_({b})" for name in ("add", "mul", "div") for b in ("b", "0.3")),
    "((a.float() + b.float()) / 2).bfloat16()",
    "torch.add(a.float(), b.float(), alpha=0.3)",
    "torch.sub(a, b, alpha=-1)",
    "a.t() * b.t().contiguous()",
    "torch.cat([a * 3, b]) + torch.stack([b, a], 1).flatten(0, 1)",
]
# Eager torch rounds these in one way in its vector loop, and in another for the elements left over.
READ_AT_ONCE = ["torch.add(a.half(), b.half(), alpha=0.3)", "a.float().add(0.7, alpha=0.3)"]


def values(seed, dtype, shape=(37, 71)):
    scaled = random(*shape, dtype=torch.float64, seed=seed) * 40
    scaled = scaled * 10 ** random(*shape, dtype=torch.float64, seed=seed + 9).clamp(-6, 1)
    dtype = getattr(torch, dtype)
    return scaled.to(dtype) if dtype.is_floating_point else scaled.long().to(dtype)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operands")
    return [save({d: values(seed, d) for d in DTYPES}, folder / f"{seed}.pt") for seed in (1, 2)]


def is_lazy(tensor):
    return expression_of(tensor) is not None


def assert_same_bits(found, expected):
    """All NaNs are alike."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    pair = [own.nan_to_num(0.125, torch.inf, -torch.inf) for own in (real_of(found), expected)]
    assert raw_bytes(pair[0]) == raw_bytes(pair[1])


@pytest.mark.parametrize("formula", FORMULAS + READ_AT_ONCE)
def test_any_part_of_a_result_is_that_of_eager_torch(files, formula):
    eager, lazy = [*map(torch.load, files)], [*map(lazyload.load, files)]
    for first, second in itertools.product(DTYPES, DTYPES if "b" in formula else DTYPES[:1]):
        sides = [{"a": side[0][first], "b": side[1][second]} for side in (eager, lazy)]
        try:
            expected = eval(formula, globals(), sides[0])
        except RuntimeError:
            with pytest.raises(RuntimeError):
                eval(formula, globals(), sides[1])
            continue
        found = eval(formula, {"np": np, "torch": torch}, sides[1])
        assert is_lazy(found) == (formula in FORMULAS), (first, second)
        assert found.stride() == expected.stride()
        for part in (np.s_[:], np.s_[3:, 5:8], np.s_[2, 4]):
            assert_same_bits(found[part], expected[part])


def test_a_result_of_many_blocks_is_that_of_eager_torch(tmp_path):
    a, b = (values(seed, "bfloat16", (1201, 2003)) for seed in (1, 2))
    state = lazyload.load(save({"a": a, "b": b}, tmp_path / "a.pt"))

    def merged(a, b):
        return (a + 0.3 * (b - a)).float().add(b, alpha=0.1).t() / 3

    assert_same_bits(merged(**state), merged(a, b))


def test_a_lone_element_is_promoted_as_in_eager_torch(tmp_path):
    eager = {"a": torch.tensor(0.3).half(), "b": torch.tensor(2049), "c": torch.tensor(7)}
    lazy = lazyload.load(save(eager, tmp_path / "a.pt"))
    assert_same_bits(lazy["a"] * lazy["b"], eager["a"] * eager["b"])
    assert_same_bits((lazy["b"] + lazy["c"]) / 2, torch.tensor(1028.0))


@pytest.mark.parametrize("step", ["total + x * w", "x * w + total", "total.add_(x.float() * w)"])
def test_a_soup_of_hundreds_needs_no_recursion(tmp_path, step):
    parts = {str(seed): values(seed, "bfloat16", (5, 9)) for seed in range(600)}

    def soup(tensors):
        total, *others = tensors.values()
        for number, x in enumerate(others):
            total = eval(step, {"total": total, "x": x, "w": 1 / (number + 1)})
        return total

    found = soup(lazyload.load(save(parts, tmp_path / "a.pt")))
    assert len(views_of(expression_of(found))) == len(parts)
    assert_same_bits(found, soup(parts))


def test_what_is_used_twice_is_read_once(files):
    def halved(x):
        for _ in range(100):
            x = x * 0.25 + x * 0.75
        return x

    found = halved(lazyload.load(files[0])["float32"])
    assert len(views_of(expression_of(found))) == 1
    assert_same_bits(found, halved(values(1, "float32")))


def test_joins_and_sums_in_turn_do_not_grow_without_bound(files):
    def smoothed(x):
        for _ in range(60):
            x = (x + torch.cat([x[1:], x[:1]])) / 2
        return x

    assert_same_bits(smoothed(lazyload.load(files[0])["float32"]), smoothed(values(1, "float32")))


def test_a_change_in_place_shows_in_aliases_and_not_in_copies(files):
    lazy, expected = lazyload.load(files[0])["float32"], values(1, "float32")
    alias, copy = lazy.detach().t().detach(), lazy * 2
    lazy /= 3
    assert is_lazy(lazy)
    assert_same_bits(alias, (expected / 3).t())
    assert_same_bits(copy, expected * 2)


def test_a_gradient_is_added_once_after_a_custom_function(files):
    weight = nn.Parameter(lazyload.load(files[0])["float32"])
    doubled = Double.apply(weight)
    for result in (doubled, weight, doubled):
        result.sum().backward(retain_graph=True)
    assert weight.grad.unique().tolist() == [5]


def test_a_script_under_patch_stops_reading_what_it_uses_in_a_loop(tmp_path):
    weight = random(1024, 1024, dtype=torch.float32)
    path = save({"w": weight}, tmp_path / "a.pt")
    with lazyload.patch():
        lazy = torch.load(path)["w"]
        results = [lazy * step for step in range(12)]
    assert is_lazy(results[0]) and not is_lazy(lazy)
    assert all(torch.equal(own, weight * step) for step, own in enumerate(results))


def test_a_real_operand_or_adding_zero_gives_a_real_tensor(files):
    lazy = lazyload.load(files[0])["float32"]
    assert type(lazy + 0) is type(lazy * torch.ones(lazy.shape)) is torch.Tensor


@pytest.mark.parametrize("damaged", [0, 1])
@pytest.mark.parametrize("combine", [torch.add, lambda *pair: torch.cat(pair)])
def test_the_checksums_of_both_files_are_checked(tmp_path, damaged, combine):
    weights = [random(64, 64, seed=seed) for seed in range(2)]
    paths = [save({"w": weights[n]}, tmp_path / f"{n}.pt") for n in range(2)]
    flip_byte_of(paths[damaged], weights[damaged])
    both = combine(*(lazyload.load(path)["w"] for path in paths))
    assert is_lazy(both)
    with refused(f"{damaged}.pt is damaged"):
        for rows in both.chunk(4):
            real_of(rows)


def test_results_are_kept_as_the_tensors_of_their_blocks_are(files):
    gc.collect()
    model, before = nn.Linear(71, 37), len(os.listdir("/proc/self/fd"))
    with lazyload.lazy_state_dict(files[0]) as a, lazyload.lazy_state_dict(files[1]) as b:
        model.bias.data = a["float32"][:, 0] * 2
        model.weight = nn.Parameter(a["float32"] + b["float32"])
        model.extra = a["float16"] - b["float16"]
    assert type(model.weight) is nn.Parameter and type(model.extra) is torch.Tensor
    assert len(os.listdir("/proc/self/fd")) == before
    assert torch.equal(model.bias, values(1, "float32")[:, 0] * 2)
    assert torch.equal(model.weight, values(1, "float32") + values(2, "float32"))


def added(paths, is_in_place):
    with lazyload.lazy_state_dict(paths[0]) as a, lazyload.lazy_state_dict(paths[1]) as b:
        result = a["w"].add_(b["w"]) if is_in_place else a["w"] + b["w"]
    assert is_lazy(result)
    return result


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("source", [0, 1])
@pytest.mark.parametrize("how", ["zip", "legacy", "deleted"])
def test_a_result_outlives_its_sources(tmp_path, how, source, is_in_place):
    weights = [random(64, 64, seed=seed) for seed in range(2)]
    paths = [save({"w": weights[n]}, tmp_path / f"{n}.pt") for n in range(2)]
    result = added(paths, is_in_place)
    if how == "deleted":
        os.remove(paths[source])
    else:
        torch.save(result, paths[source], _use_new_zipfile_serialization=how == "zip")
        assert torch.equal(torch.load(paths[source]), weights[0] + weights[1])
    assert torch.equal(result, weights[0] + weights[1])


def test_only_a_save_over_their_source_reads_the_results(tmp_path):
    weight, other = random(64, 64), save({}, tmp_path / "other.pt")
    path = save({"w": weight}, tmp_path / "a.pt")
    with lazyload.lazy_state_dict(path) as state:
        result = state["w"] * 2
        torch.save({}, other)
        assert is_lazy(result)
        torch.save(result, path)
        assert is_lazy(state["w"])
    assert torch.equal(torch.load(path), weight * 2)
