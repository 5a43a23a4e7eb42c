"""Filling models as people build them."""

import argparse

import pytest
import torch
from support import (
    ROTARY,
    assert_same,
    flip_byte_of,
    glm_quantized,
    glm_rank,
    module_of,
    random,
    refused,
    save,
    save_glm,
    whole_glm,
)
from torch import nn

import lazyload


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 8), nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 50)
        self.head.weight = self.table.weight
        self.register_buffer("cache", torch.ones(3), persistent=False)


@pytest.fixture
def trained():
    model = Tied()
    model.norm(torch.randn(5, 8))
    return model.state_dict()


@pytest.fixture
def path(tmp_path, trained):
    return save({"module": trained}, tmp_path / "model.pt")


def test_tensors_are_filled_in_place(path, trained):
    model = Tied()
    before = {name: (t, t.data_ptr()) for name, t in model.state_dict(keep_vars=True).items()}
    assert lazyload.load_into(model, path) == ([], [])
    assert_same(model.state_dict(), trained)
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is before[name][0]
        assert tensor.data_ptr() == before[name][1]


def test_a_meta_model_keeps_its_ties_and_attributes(path, trained, caplog):
    model = Tied().to("meta")
    model.head.weight = model.table.weight
    model.table.weight.model_parallel = True
    model.head.bias.requires_grad = False
    lazyload.load_into(model, path, device="cpu")
    assert_same(model.state_dict(), trained)
    assert model.head.weight is model.table.weight
    assert type(model.table.weight) is nn.Parameter
    assert model.table.weight.model_parallel
    assert (model.table.weight.requires_grad, model.head.bias.requires_grad) == (True, False)
    assert (
        "Still on the meta device, so give them values before the model runs: cache" in caplog.text
    )


def test_weights_tied_only_in_the_file_stay_apart_in_the_model(path, trained):
    model = module_of(trained, "meta")
    lazyload.load_into(model, path, device="cpu")
    assert_same(model.state_dict(), trained)
    assert model.head.weight.data_ptr() != model.table.weight.data_ptr()


def test_one_name_of_a_tie_is_enough(tmp_path, trained):
    model, less = Tied(), {name: t for name, t in trained.items() if name != "head.weight"}
    assert lazyload.load_into(model, save(less, tmp_path / "a.pt")) == ([], [])
    assert_same(model.state_dict(), trained)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_values_take_the_parameters_dtype_unless_one_is_given(path, trained, dtype):
    model, expected = Tied().half(), Tied().to(dtype or torch.float16)
    expected.load_state_dict(trained)
    lazyload.load_into(model, path, dtype=dtype)
    assert_same(model.state_dict(), expected.state_dict())


def test_destinations_with_any_strides(tmp_path):
    weights = {"turned": random(30, 20), "part": random(4, 3), "expanded": random(5, 6)}
    weights["unfolded"] = random(4, 3)
    model, around = module_of(weights), torch.ones(6, 9).half()
    model.turned.data, model.part.data = random(20, 30).t(), around[1:5, 2:5]
    model.expanded.data = random(1).expand(5, 6)
    model.unfolded.data = random(6).unfold(0, 3, 1)
    lazyload.load_into(model, save(weights, tmp_path / "a.pt"))
    assert_same(model.state_dict(), weights)
    assert (around == 1).sum() == around.numel() - (weights["part"] != 1).sum()


@pytest.mark.parametrize("start", ["cpu", "meta"])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_layers(tmp_path, start, bits):
    expected = glm_quantized(glm_rank(whole_glm(), 3, 4), bits)
    model, root = module_of(expected, start), save_glm(tmp_path, whole_glm(), 8)
    lazyload.load_into(model, root, 3, world_size=4, quantize=f"int{bits}", device="cpu")
    assert_same(model.state_dict(), expected)


def test_all_faults_are_told_together_before_anything_changes(path, trained):
    shapes = {**trained, "head.bias": random(49), "reward.weight": random(1)}
    del shapes["norm.bias"]
    model = module_of(shapes)
    phrases = "Missing.*: reward.weight", "Unexpected.*: norm.bias", r"head.bias: shape \[50\]"
    for strict in (True, False):
        with refused("unchanged", *phrases):
            lazyload.load_into(model, path, strict=strict)
    assert not any(tensor.any() for tensor in model.state_dict().values())


def test_a_reward_model_loads_its_base_without_strict(path, trained, caplog):
    model = Tied()
    model.reward_head = nn.Linear(8, 1, bias=False, device="meta")
    with refused("reward_head.weight", "strict=False"):
        lazyload.load_into(model, path)
    report = lazyload.load_into(model, path, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["reward_head.weight"], [])
    assert_same(model.state_dict(), trained, ignore=["reward_head.weight"])
    assert "meta device, so give them values before the model runs: reward_head" in caplog.text


@pytest.mark.parametrize("table", ["absent", "extra", "too long"])
def test_a_rotary_table_never_fails_a_strict_load(tmp_path, table):
    stored, wanted = whole_glm(), whole_glm()
    if table == "too long":
        stored[ROTARY] = stored[ROTARY].repeat(4)
    else:
        del (stored if table == "absent" else wanted)[ROTARY]
    model = module_of(wanted)
    assert lazyload.load_into(model, save_glm(tmp_path, stored, 1)) == ([], [])
    assert_same(model.state_dict(), wanted, ignore=[ROTARY])


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_a_long_rotary_table_is_taken_only_if_it_repeats(tmp_path, caplog, device):
    def table(size):
        return {ROTARY: 1e-4 ** (torch.arange(size) / size)}

    model = module_of(table(4), device)
    lazyload.load_into(model, save(table(8), tmp_path / "wider.pt"), device="cpu")
    assert "another size" in caplog.text
    assert model.state_dict()[ROTARY].is_meta or not model.state_dict()[ROTARY].any()
    repeated = {ROTARY: table(4)[ROTARY].repeat(3)}
    lazyload.load_into(model, save(repeated, tmp_path / "merged.pt"), device="cpu")
    assert_same(model.state_dict(), table(4))


def test_a_batch_norm_from_before_its_counter(tmp_path, trained):
    old = {name: tensor for name, tensor in trained.items() if "tracked" not in name}
    model = Tied()
    assert lazyload.load_into(model, save(old, tmp_path / "old.pt")) == ([], [])
    assert torch.equal(model.norm.running_mean, old["norm.running_mean"])


def test_a_model_built_in_inference_mode_takes_a_cast(tmp_path):
    weights = nn.Linear(3, 4).half().state_dict()
    with torch.inference_mode():
        model = nn.Linear(3, 4)
    lazyload.load_into(model, save(weights, tmp_path / "half.pt"))
    assert torch.equal(model.weight, weights["weight"].float())


def test_an_offloaded_model_is_refused(path):
    model = pytest.importorskip("accelerate").cpu_offload(Tied(), torch.device("cpu"))
    with refused("unchanged", "load before offloading"):
        lazyload.load_into(model, path)


def test_an_error_in_mid_load_says_that_the_model_is_partly_overwritten(path, trained):
    flip_byte_of(path, trained["table.weight"])
    with refused("CRC", "partly overwritten"):
        lazyload.load_into(Tied(), path)


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_have_no_memory_to_fill(tmp_path):
    path = save(nn.Linear(3, 4).state_dict(), tmp_path / "a.pt")
    freed = nn.Linear(3, 4)
    freed.weight.storage().resize_(0)
    with refused("weight: .* memory freed"):
        lazyload.load_into(freed, path)


def test_a_recurrent_layer_from_the_meta_device_runs(tmp_path):
    expected, model, inputs = nn.GRU(3, 4), nn.GRU(3, 4, device="meta"), torch.randn(5, 1, 3)
    lazyload.load_into(model, save(expected.state_dict(), tmp_path / "a.pt"), device="cpu")
    assert torch.equal(model(inputs)[0], expected(inputs)[0])


def test_extra_state_reaches_its_module_or_is_named(tmp_path, caplog):
    class Scaled(nn.Module):
        scale = torch.ones(2)

        def get_extra_state(self):
            return self.scale

        def set_extra_state(self, state):
            self.scale = state

    model = Scaled()
    lazyload.load_into(model, save({"_extra_state": torch.arange(3)}, tmp_path / "a.pt"))
    assert model.scale.tolist() == [0, 1, 2]
    assert not caplog.text
    model.register_buffer("w", torch.ones(1))
    lazyload.load_into(model, save({"w": model.w, "_extra_state": 7.0}, tmp_path / "a.pt"))
    assert model.scale == 7.0
    payload = {"w": model.w, "_extra_state": argparse.Namespace(scale=8.0)}
    lazyload.load_into(model, save(payload, tmp_path / "a.pt"))
    assert model.scale == 7.0
    assert "left as it was: _extra_state" in caplog.text


@pytest.mark.parametrize("values", [torch.int8, torch.int32])
@pytest.mark.parametrize("scales", [torch.float16, torch.bfloat16, torch.float32])
def test_quantized_results_take_the_dtypes_of_the_model(tmp_path, values, scales):
    root = save_glm(tmp_path / "glm", whole_glm(), 1)
    expected = {
        name: tensor.to(scales if tensor.is_floating_point() else values)
        for name, tensor in glm_quantized(whole_glm(), 8).items()
    }
    model = module_of({name: torch.zeros_like(tensor) for name, tensor in expected.items()})
    lazyload.load_into(model, root, quantize="int8")
    assert_same(model.state_dict(), expected)
