"""One process saves, and torch and safetensors read."""

import argparse
import collections
import enum
import json
import os
import weakref
import zipfile

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import assert_same, cli, flip_byte_of, load, needs_lazy_tensors, random, refused, save
from torch import nn

import lazyload
from lazyload.core.collector import collector_paused


def described(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.requires_grad, value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if type(value) in (list, tuple):
        return type(value), [described(item) for item in value]
    return type(value), value if isinstance(value, set) else repr(value)


def tied_model(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model


def training_run(seed):
    model = tied_model(seed)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def steps(run, count=3):
    losses = []
    for _ in range(count):
        run["optimizer"].zero_grad()
        loss = run["model"](torch.arange(6)).square().mean()
        loss.backward()
        run["optimizer"].step()
        run["scheduler"].step()
        run["step"] += 1
        losses.append(loss.item())
    return losses


def strided_tensors():
    base = random(6, 10, 4, dtype=torch.float32)
    return {
        "transposed": base.permute(2, 0, 1),
        "stepped": base[1::2, ::3],
        "expanded": base[0, :1].expand(5, 4),
        "scalar": base[1, 1, 1],
        "empty": base[:0],
        "flags": base > 0,
        "half": base.bfloat16()[:, 3],
        "conjugate": torch.view_as_complex(base[..., :2].contiguous()).conj(),
    }


KEYS = st.one_of(st.text(max_size=3), st.integers(-3, 3), st.tuples(st.integers(0, 1), st.none()))
LEAVES = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=5)),
    *(st.binary(max_size=4), st.binary(max_size=4).map(bytearray), st.complex_numbers()),
    st.sets(st.integers(0, 99), max_size=3),
    st.lists(st.integers(0, 3), max_size=3).map(collections.Counter),
    st.sampled_from([torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), -(2**31), 2**200]),
    st.sampled_from([*strided_tensors().values(), nn.Parameter(torch.ones(2))]),
    st.just(torch.ones(3, requires_grad=True)),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.dictionaries(KEYS, inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


@settings(max_examples=80)
@given(TREES)
def test_plain_torch_load_gives_back_any_tree(tmp_path, tree):
    (path,) = lazyload.save(tree, tmp_path / "a.pt")
    assert described(torch.load(str(path))) == described(tree)
    assert zipfile.ZipFile(path).testzip() is None


def test_lookalikes_become_what_torch_load_takes(tmp_path):
    level = enum.IntEnum("Level", "LOW HIGH")
    state = {
        "version": torch.__version__,
        "loss": numpy.float32(0.5),
        "level": level.HIGH,
        "seen": collections.defaultdict(list, a=[1]),
        "a.b": torch.zeros(1),
        "a": {"b": torch.ones(1)},
    }
    lazyload.save(state, tmp_path / "a.pt")
    expected = {**state, "version": str(torch.__version__), "loss": 0.5, "level": 2}
    assert described(torch.load(tmp_path / "a.pt")) == described({**expected, "seen": {"a": [1]}})


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
def test_tensors_of_any_strides(tmp_path, name):
    tensors = {name: each for name, each in strided_tensors().items() if name != "conjugate"}
    (path,) = lazyload.save(tensors, tmp_path / name)
    assert_same(load_file(path), tensors)
    assert_same(load(tmp_path / name), tensors)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.parametrize("by_lazyload", [True, False])
def test_a_run_goes_on_as_if_it_had_not_stopped(tmp_path, by_lazyload):
    run, resumed = training_run(0), training_run(1)
    steps(run)
    lazyload.save(run, tmp_path / "run.pt")
    if by_lazyload:
        lazyload.load_into(resumed, tmp_path / "run.pt")
    else:
        saved = torch.load(tmp_path / "run.pt")
        assert saved["model"]._metadata == run["model"].state_dict()._metadata
        assert saved["model"]["0.weight"].data_ptr() == saved["model"]["2.weight"].data_ptr()
        resumed["step"] = saved.pop("step")
        for key, value in saved.items():
            resumed[key].load_state_dict(value)
    assert (steps(resumed), resumed["step"]) == (steps(run), 6)


@pytest.mark.parametrize("as_dicts", [False, True])
def test_dtype_spares_the_optimizer(tmp_path, as_dicts):
    run = training_run(0)
    steps(run)
    state = {key: run[key].state_dict() if as_dicts else run[key] for key in ("model", "optimizer")}
    lazyload.save(state, tmp_path / "run.pt", dtype=torch.bfloat16)
    saved = torch.load(tmp_path / "run.pt")
    assert described(saved["optimizer"]) == described(run["optimizer"].state_dict())
    assert_same(saved["model"], run["model"].bfloat16().state_dict())


def test_a_cast_that_overflows_leaves_the_earlier_file(tmp_path):
    (path,) = lazyload.save({"w": torch.ones(2)}, tmp_path / "a.safetensors")
    with refused("'w' would overflow float16"):
        lazyload.save({"w": torch.tensor([1e9])}, path, dtype="float16")
    assert_same(load_file(path), {"w": torch.ones(2)})
    assert os.listdir(tmp_path) == [path.name]


def test_wrappers_leave_no_trace(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = nn.ModuleDict({"module": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
    expected = model.state_dict()
    model["norm"] = checkpoint_wrapper(model["norm"])
    if hasattr(torch, "compile"):
        model["module"] = torch.compile(model["module"], backend="eager")
    lazyload.save(nn.DataParallel(model), tmp_path / "a.pt")
    saved = torch.load(tmp_path / "a.pt")
    assert_same(saved, expected)
    assert saved._metadata == expected._metadata


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "folder"])
def test_damage_is_noticed(tmp_path, name):
    tensors = {"w": random(64, 8)}
    (path,) = lazyload.save(tensors, tmp_path / name)
    flip_byte_of(path, tensors["w"])
    with refused("'w'|: w| w ", "CRC"):
        load(tmp_path / name)
    assert cli("verify", tmp_path / name, check=False).returncode == 1


def test_a_folder_is_replaced_only_with_force_and_keeps_other_files(tmp_path):
    old, new = ({name: random(100) for name in "abc"} for _ in range(2))
    paths = lazyload.save(old, tmp_path, max_shard_size=400)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert [path.name for path in paths] == sorted(set(index["weight_map"].values()))
    assert (len(paths), index["metadata"]["total_size"]) == (2, 600)
    others = {"tokenizer.json", "latest", "adapter_model.safetensors"}
    for name in others:
        (tmp_path / name).write_text("gone")
    with refused("force"):
        lazyload.save(new, tmp_path)
    assert_same(load(tmp_path), old)
    lazyload.save(new, tmp_path, force=True)
    assert_same(load(tmp_path), new)
    assert set(os.listdir(tmp_path)) == {"model.safetensors", *others}


@pytest.mark.parametrize("name", ["é" * 120 + ".pt", "folder"], ids=["long name", "folder"])
def test_a_private_file_stays_private(tmp_path, name, caplog):
    (path,) = lazyload.save({"w": torch.ones(1)}, tmp_path / name)
    path.chmod(0o600)
    lazyload.save({"w": torch.zeros(1)}, tmp_path / name, force=True)
    assert (path.stat().st_mode & 0o777, load(path)["w"].item(), caplog.text) == (0o600, 0, "")


def test_an_earlier_checkpoint_that_hides_the_new_one_is_named(tmp_path, caplog):
    save({"module": {"w": torch.ones(1)}}, tmp_path / "mp_rank_00_model_states.pt")
    lazyload.save({"w": torch.zeros(1)}, tmp_path, force=True)
    assert load(tmp_path)["w"].item() == 1
    assert "also holds an earlier checkpoint" in caplog.text


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_and_a_long_list(tmp_path):
    model, order = tied_model(), [*range(200), 0.5, "end"]
    lazyload.save({"model": torch.jit.script(model), "order": order}, tmp_path / "a.pt")
    saved = torch.load(tmp_path / "a.pt")
    assert_same(saved["model"], model.state_dict())
    assert described(saved["order"]) == described(order)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "folder"])
def test_nothing_keeps_the_tensors_after_the_call(tmp_path, name):
    values = numpy.ones(4)
    memory = weakref.ref(values)
    with collector_paused():
        lazyload.save({"w": torch.from_numpy(values)}, tmp_path / name)
        del values
        assert memory() is None


def test_files_that_ranks_saved_one_by_one_make_a_checkpoint(tmp_path):
    for rank in range(2):
        state = {"module": {"w": torch.full((2,), rank)}, "mp_world_size": 2}
        lazyload.save(state, tmp_path / f"mp_rank_0{rank}_model_states.pt")
    assert load(tmp_path, 1)["w"].tolist() == [1, 1]


def cyclic():
    inner = []
    inner.append(inner)
    return inner


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: argparse.Namespace(), "Namespace"),
        (lambda: numpy.zeros(2), "from_numpy"),
        (lambda: print, "builtin_function"),
        (lambda: 1 << 5000, "int"),
        (cyclic, "contains itself"),
        (lambda: torch.empty(2, device="meta"), "meta"),
        (lambda: torch.eye(2).to_sparse(), "to_dense"),
        (lambda: nn.parameter.UninitializedParameter(), "until its module has run"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_by_name_first(tmp_path, make, cause):
    with refused("'extra.odd", cause):
        lazyload.save({"w": torch.ones(2), "extra": {"odd": make()}}, tmp_path / "new" / "a.pt")
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["a.safetensors", "folder"])
@pytest.mark.parametrize(
    "state, phrase",
    [
        ({"w": torch.ones(1), "step": 3}, "step.*name a .pt"),
        ({"model": nn.Linear(1, 1)}, "model.*name a .pt"),
        ({7: torch.ones(1)}, "7.*name a .pt"),
        ([torch.ones(1)], "The state.*name a .pt"),
        ({"z": torch.ones(1, dtype=torch.complex128)}, "'z'.*complex128"),
    ],
)
def test_safetensors_takes_only_names_and_tensors(tmp_path, name, state, phrase):
    with refused(phrase):
        lazyload.save(state, tmp_path / name)
    assert not os.listdir(tmp_path)


def test_bad_arguments(tmp_path):
    state = {"w": torch.ones(1)}
    with refused("max_shard_size needs a folder"):
        lazyload.save(state, tmp_path / "a.pt", max_shard_size="1GB")
    with refused("local path"):
        lazyload.save(state, "s3://bucket/a.pt")
    (tmp_path / "a.pt").mkdir()
    with refused("is not a file"):
        lazyload.save(state, tmp_path / "a.pt")


def test_zero_3_placeholders_are_not_saved_as_weights(tmp_path):
    model = nn.Linear(2, 2)
    model.weight.ds_shape, model.weight.data = model.weight.shape, torch.empty(0)
    with refused("ZeRO-3", "lazyload convert"):
        lazyload.save(model, tmp_path / "a.pt")


@needs_lazy_tensors
def test_lazy_tensors_are_tied_in_the_file_only_if_they_share_memory(tmp_path):
    weight = random(4, 4)
    save({"a": weight, "tied": weight}, tmp_path / "a.pt")
    state = lazyload.load(tmp_path / "a.pt")
    state.update(clone=state["tied"].clone(), sum=state["a"] + state["a"])
    state.update(same_sum=state["sum"].detach(), other_sum=state["sum"].clone())
    lazyload.save(state, tmp_path / "b.pt")
    saved, first = torch.load(tmp_path / "b.pt"), {}
    owners = [first.setdefault(tensor.data_ptr(), name) for name, tensor in saved.items()]
    assert owners == ["a", "a", "clone", "sum", "sum", "other_sum"]
    assert_same(saved, {name: weight * (2 if "sum" in name else 1) for name in state})


@needs_lazy_tensors
@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "folder"])
def test_lazy_tensors_may_replace_their_own_file(tmp_path, name):
    tensors, path = {"a": random(8, 4), "b": random(3)}, tmp_path / name
    save(tensors, path) if name == "a.pt" else lazyload.save(tensors, path)
    before = lazyload.load(path)
    lazyload.save({"b": before["b"] * 2, "a": before["a"].t()}, path, force=True)
    assert_same(load(path), {"a": tensors["a"].t(), "b": tensors["b"] * 2})
    assert_same({key: torch.empty_like(tensors[key]).copy_(before[key]) for key in before}, tensors)
