"""A load keeps a model's Parameter objects, so whatever refers to them goes on working."""

import weakref

import pytest
import torch
from support import random, refused, save
from torch import nn

import lazyload


def step(model, optimizer):
    model(torch.ones(2, 3, dtype=model.weight.dtype)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("dtype", [None, torch.float64])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_optimizer_built_on_a_meta_model_trains_it(tmp_path, dtype, mode):
    expected, model, seen = nn.Linear(3, 4), nn.Linear(3, 4, device="meta"), []
    optimizer, weight = torch.optim.SGD(model.parameters(), lr=0.1), weakref.ref(model.weight)
    model.weight.register_hook(seen.append)
    path = save(expected.state_dict(), tmp_path / "a.pt")
    with mode():
        lazyload.load_into(model, path, device="cpu", dtype=dtype)
    step(model, optimizer)
    step(expected.to(dtype), torch.optim.SGD(expected.parameters(), lr=0.1))
    assert torch.equal(model.weight, expected.weight)
    assert weight() is model.weight
    assert torch.equal(*seen, expected.weight.grad)


def test_a_meta_buffer_keeps_its_object(tmp_path):
    expected, model = nn.BatchNorm1d(3), nn.BatchNorm1d(3, device="meta")
    expected(torch.randn(5, 3))
    mean = model.running_mean
    lazyload.load_into(model, save(expected.state_dict(), tmp_path / "a.pt"), device="cpu")
    assert torch.equal(mean, expected.running_mean)


def test_a_meta_buffer_that_is_a_view_does_not_keep_its_meta_base(tmp_path):
    model, mask = nn.Module(), torch.ones(3, 3).tril().view(1, 3, 3)
    model.register_buffer("mask", torch.ones(3, 3, device="meta").view(1, 3, 3))
    lazyload.load_into(model, save({"mask": mask}, tmp_path / "a.pt"), device="cpu")
    assert torch.equal(model.mask, mask)
    assert model.mask._base is None  # torch.compile rebuilds a view from its base


@pytest.fixture
def two_heads(tmp_path):
    weights = {f"{n}.weight": random(4, 3, dtype=torch.float32) for n in range(2)}
    weights["1.weight"] = weights["1.weight"] + 1
    return nn.ModuleList(nn.Linear(3, 4, bias=False) for _ in range(2)), weights


def test_untying_is_refused_if_an_optimizer_would_miss_the_new_parameter(tmp_path, two_heads):
    (model, weights), path = two_heads, save(two_heads[1], tmp_path / "a.pt")
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with refused("unchanged", "1.weight", "build the optimizer after"):
        lazyload.load_into(model, path)
    assert model[1].weight is model[0].weight
    optimizer.param_groups.clear()
    lazyload.load_into(model, path)
    assert torch.equal(model[1].weight, weights["1.weight"])


def test_two_objects_over_one_memory_are_untied_and_kept(tmp_path, two_heads):
    model, weights = two_heads
    model[1].weight.data = model[0].weight.data
    before = torch.optim.SGD(model.parameters(), lr=0.1).param_groups[0]["params"]
    lazyload.load_into(model, save(weights, tmp_path / "a.pt"))
    assert [tensor.tolist() for tensor in before] == [t.tolist() for t in weights.values()]


OUT_OF_MEMORY = getattr(torch.cuda, "OutOfMemoryError", MemoryError)


@pytest.mark.parametrize("error", [OUT_OF_MEMORY("CUDA out of memory"), OSError(5, "I/O error")])
def test_an_error_in_mid_load_keeps_its_type(tmp_path, caplog, error):
    class Failing(nn.Linear):
        def get_extra_state(self):
            return 1

        def set_extra_state(self, state):
            raise error

    with pytest.raises(type(error)) as raised:
        lazyload.load_into(Failing(3, 4), save(Failing(3, 4).state_dict(), tmp_path / "a.pt"))
    assert raised.value is error
    assert "partly overwritten" in f"{error}{caplog.text}"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_meta_model_may_be_loaded_in_part(tmp_path):
    model, weight = torch.jit.script(nn.Linear(3, 4, device="meta")), random(4, 3).float()
    path = save({"weight": weight}, tmp_path / "a.pt")
    assert lazyload.load_into(model, path, device="cpu", strict=False) == (["bias"], [])
    assert torch.equal(model.weight, weight)


def test_a_recurrent_layer_packs_its_new_weights_as_after_to(tmp_path):
    seen = []

    class Layer(nn.LSTM):
        def flatten_parameters(self):  # torch's does something only on a GPU
            seen.append([weight.tolist() for weight in self.parameters() if not weight.is_meta])

    model, state = Layer(3, 4, device="meta"), nn.LSTM(3, 4).state_dict()
    lazyload.load_into(model, save(state, tmp_path / "a.pt"), device="cpu")
    assert seen[-1] == [weight.tolist() for weight in state.values()]
