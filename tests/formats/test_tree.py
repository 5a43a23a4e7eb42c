"""A checkpoint's whole tree, against what torch.load and torch's own unflattening give."""

import argparse
import collections
import pickle

import numpy
import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, refused, save, torch_load, whole_glm
from torch import nn

import lazyload
from lazyload.layouts import open_layout
from lazyload.layouts.base import Query
from lazyload.runtime.rebuild import rebuild

needs_dcp = pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch can't write them")


def rebuilt(path):
    """With each tensor's flat name and shape in its place."""
    layout = open_layout(str(path), Query(may_be_empty=True))
    return rebuild(layout.name, layout.tree(0), lambda name, tensor: (name, tensor.shape))


def save_distributed(state, path):
    from torch.distributed import checkpoint

    checkpoint.save(state, checkpoint_id=path, no_dist=True)
    return path


def training_state():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    return {**{name: part.state_dict() for name, part in parts.items()}, "step": 7}


PLAIN = [
    {0: (1, [2.5, None]), (1, "a"): {True: b"\xff\0"}, "": b""},
    collections.OrderedDict(b=1, a=2),
    collections.Counter({30: 1, 80: 2}),
    collections.defaultdict(list, a=[1]),
    collections.deque([1, 2], 5),
    {1, 2},
    frozenset("a"),
    bytearray(b"ab"),
    1 + 2j,
    torch.bfloat16,
    torch.device("cuda", 1),
    numpy.float64(0.1),
    numpy.int32(-3),
]


@pytest.mark.parametrize("protocol", [2, 4])
def test_plain_data_comes_back_as_torch_gives_it(tmp_path, protocol):
    path = save(PLAIN, tmp_path / "a.pt", pickle_protocol=protocol)
    assert repr(rebuilt(path)) == repr(torch_load(path))


def test_arrays_stay_arrays(tmp_path):
    arrays = [numpy.arange(6, dtype=">u4").reshape(2, 3).T, numpy.zeros((0, 2))]
    for found, saved in zip(rebuilt(save(arrays, tmp_path / "a.pt")), arrays):
        assert found.shape == saved.shape
        assert found.tolist() == saved.tolist()


def test_tensors_have_their_flat_names(tmp_path):
    state = training_state()
    path = save(state, tmp_path / "a.pt")
    tree = rebuilt(path)
    assert tree["optimizer"]["state"][1]["exp_avg"] == ("optimizer.state.1.exp_avg", (2,))
    assert "optimizer.state.1.exp_avg" in lazyload.open_checkpoint(path, key="").tensors()
    assert tree["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]
    assert tree["model"]._metadata == state["model"]._metadata


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (argparse.Namespace(a=1), "an object of argparse.Namespace"),
        (print, "builtins.print"),
        (collections.defaultdict(argparse.Namespace), "collections.defaultdict"),
        (numpy.array(["text"]), "numpy array of text"),
    ],
)
def test_anything_else_is_refused_by_name(tmp_path, value, cause):
    with refused("'run.0.args'", cause, "not plain data"):
        rebuilt(save({"run": [{"args": value}]}, tmp_path / "a.pt"))


def test_shared_containers_stay_shared_and_a_cycle_is_refused(tmp_path):
    doubled = [1]
    for _ in range(60):
        doubled = [doubled, doubled]
    first, second = rebuilt(save(doubled, tmp_path / "a.pt"))
    assert first is second
    doubled.append(doubled)
    with refused("'2' contains itself"):
        rebuilt(save(doubled, tmp_path / "a.pt"))


def test_weights_from_several_files_are_one_flat_dict(tmp_path):
    save_file({"a.b": torch.ones(2)}, tmp_path / "a.safetensors", {"format": "pt"})
    assert rebuilt(tmp_path / "a.safetensors") == {"a.b": ("a.b", (2,))}
    whole = whole_glm()
    lazyload.convert(save(whole, tmp_path / "a.pt"), tmp_path / "out", max_shard_size=20_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert rebuilt(tmp_path / "out") == {name: (name, t.shape) for name, t in whole.items()}


@needs_dcp
def test_a_distributed_checkpoint_nests_as_torch_nests_it(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    state = {**training_state(), "more": {"pair": (torch.ones(2), 1), "list": [2, {"a": 1}]}}
    dcp_to_torch_save(save_distributed(state, tmp_path / "dcp"), tmp_path / "a.pt")
    assert rebuilt(tmp_path / "dcp") == rebuilt(tmp_path / "a.pt")


@pytest.mark.parametrize("write", [save, pytest.param(save_distributed, marks=needs_dcp)])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_metadata_has_every_plain_value(tmp_path, write, is_wrapped):
    state = training_state()
    found = lazyload.open_checkpoint(write({"app": state} if is_wrapped else state, tmp_path / "a"))
    metadata = found.metadata["app"] if is_wrapped else found.metadata
    assert (metadata["scheduler"], metadata["step"]) == (state["scheduler"], 7)
    assert metadata["optimizer"]["param_groups"] == state["optimizer"]["param_groups"]


@needs_dcp
def test_loading_weights_reads_no_nested_value(tmp_path):
    state = training_state()
    folder = save_distributed(state, tmp_path)
    index = pickle.loads((folder / ".metadata").read_bytes())
    (place,) = (p for key, p in index.storage_data.items() if key.fqn == "scheduler.gamma")
    with open(folder / place.relative_path, "r+b") as file:
        file.seek(place.offset)
        file.write(bytes(place.length))
    assert_same(lazyload.load_tp_checkpoint(folder), state["model"])
    with refused("'scheduler.gamma' is not a torch archive"):
        dict(lazyload.open_checkpoint(folder).metadata)


@needs_dcp
def test_extra_state_comes_from_a_distributed_checkpoint(tmp_path):
    class Counted(nn.Linear):
        state = None

        def get_extra_state(self):
            return {"calls": 3, "scale": torch.ones(2)}

        def set_extra_state(self, state):
            self.state = state

    model = Counted(2, 2)
    lazyload.load_into(model, save_distributed({"model": model.state_dict()}, tmp_path))
    assert (model.state["calls"], model.state["scale"].tolist()) == (3, [1, 1])
