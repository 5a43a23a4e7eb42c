"""What scripts do with loaded tensors where torch would treat a subclass differently."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from payloads import ballast
from support import save

import lazyload


@pytest.fixture
def both(tmp_path):
    """What torch.load returns by itself, and under `patch`."""
    state = {"ballast": ballast(), "matrix": torch.randn(32, 32), "labels": torch.arange(512)}
    path = save(state, tmp_path / "model.pt")
    plain = torch.load(path)
    with lazyload.patch():
        yield plain, torch.load(path)


def assert_equal(expected, got):
    assert got.dtype == expected.dtype
    assert torch.equal(got, expected)


def test_autocast_applies_among_loaded_tensors(both):
    with torch.autocast("cpu"):
        assert_equal(*(state["matrix"] @ state["matrix"].t() for state in both))


@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "cond"])
def test_linear_algebra_rounds_as_it_would(both, name):
    assert_equal(*(getattr(torch.linalg, name)(state["matrix"]) for state in both))


def test_batch_norm_updates_loaded_statistics(both):
    batch = torch.randn(4, 32)
    for state in both:
        mean, variance = state["matrix"][:2]
        torch.batch_norm(batch, None, None, mean, variance, True, 0.1, 1e-5, False)
    assert_equal(*(state["matrix"] for state in both))


@pytest.mark.parametrize("make", [torch.tensor, torch.DoubleTensor])
def test_a_batch_is_made_of_single_values(both, make):
    assert_equal(*(make([state["labels"][3], state["labels"][7]]) for state in both))
    assert_equal(*(make([state["matrix"][1, 2], state["matrix"][0, 0]]) for state in both))


def test_an_assigned_slice_stays_a_view_of_the_loaded_tensor(both):
    layers = [torch.nn.Linear(8, 32) for _ in both]
    for layer, state in zip(layers, both):
        layer.weight.data = state["matrix"][:, :8]
        layer.register_buffer("row", state["labels"][:300])
        state["matrix"].mul_(2)
        state["labels"].add_(1)
    assert_equal(*(layer.weight for layer in layers))
    assert_equal(*(layer.row for layer in layers))
    assert layers[0].weight.stride() == layers[1].weight.stride()


class Tagged(torch.nn.Parameter):
    pass


class Packed(torch.nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, False)  # as bitsandbytes makes its own


@pytest.mark.parametrize("kind", [Tagged, Packed])
def test_a_parameters_subclass_keeps_its_class(both, kind):
    expected, got = (kind(state["matrix"]) for state in both)
    assert type(got) is kind
    assert_equal(expected, got)


def test_another_process_is_sent_a_tensor_and_not_its_storage(both):
    """torch refuses to send a GPU's storage by itself."""
    sent = [bytes(ForkingPickler.dumps(state["matrix"])) for state in both]
    assert [b"torch.multiprocessing.reductions" in data[:60] for data in sent] == [True, True]
    assert_equal(*map(pickle.loads, sent))
