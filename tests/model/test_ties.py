"""Names that share a tensor in the model, in the file, or in both."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from support import assert_same, needs_lazy_tensors, random, refused, save
from torch import nn

import lazyload


class Model(nn.Module):
    def __init__(self, rows=50, device="cpu"):
        super().__init__()
        self.table = nn.Embedding(rows, 8, device=device)
        self.head = nn.Linear(8, rows, bias=False, device=device)
        self.head.weight = self.table.weight


class Declaring(Model):
    config = SimpleNamespace(tie_word_embeddings=True)

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head


def write(folder, form, table, head):
    weights = {"table.weight": table, "head.weight": head}
    if form == "pt":
        return save(weights, folder / "model.pt")
    if form == "legacy":
        return save(weights, folder / "model.pt", _use_new_zipfile_serialization=False)
    if form == "safetensors":
        save_file(weights, folder / "model.safetensors")
    else:
        for n, name in enumerate(weights, 1):
            save_file({name: weights[name]}, folder / f"model-0000{n}-of-00002.safetensors")
    return folder


FORMS = ["pt", "legacy", "safetensors", "two files"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_values_that_differ_in_their_last_element_are_untied(tmp_path, caplog, form, device):
    table = random(300_000, 8, dtype=torch.float32)  # several blocks
    head = table.clone()
    head[-1, -1] += 1
    model = Model(len(table), device)
    lazyload.load_into(model, write(tmp_path, form, table, head), device="cpu")
    assert_same(model.state_dict(), {"table.weight": table, "head.weight": head})
    assert type(model.head.weight) is nn.Parameter
    assert caplog.text.count("now untied: head.weight from table.weight") == 1


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("head_dtype", [torch.float16, torch.float32])
def test_equal_values_stay_tied(tmp_path, caplog, form, head_dtype):
    table, model = random(50, 8), Model()
    table[0, 0] = float("nan")
    lazyload.load_into(model, write(tmp_path, form, table, table.to(head_dtype, copy=True)))
    assert model.head.weight is model.table.weight
    assert torch.equal(model.head.weight[1:], table[1:].float())
    assert not caplog.text


def test_a_refusal_unties_nothing(tmp_path):
    model = Model()
    model.extra = nn.Linear(1, 1)
    with refused("unchanged", "extra.weight"):
        lazyload.load_into(model, write(tmp_path, "pt", random(50, 8), random(50, 8)))
    assert model.head.weight is model.table.weight


def test_one_layer_under_two_names_cannot_take_two_values(tmp_path):
    model = nn.Module()
    model.table = model.head = nn.Embedding(50, 8)
    with refused("unchanged", "'table.weight' and 'head.weight' are one layer"):
        lazyload.load_into(model, write(tmp_path, "pt", random(50, 8), random(50, 8)))


@pytest.mark.parametrize("is_equal", [True, False])
@pytest.mark.parametrize("emptied", [False, True])
def test_a_declared_tie_survives_a_meta_build(tmp_path, is_equal, emptied):
    model, table = Declaring(device="meta"), random(50, 8, dtype=torch.float32)
    model.head.weight = nn.Parameter(model.table.weight)  # as init_empty_weights leaves it
    if emptied:
        model.to_empty(device="cpu")
    head = table.clone() if is_equal else -table
    lazyload.load_into(model, write(tmp_path, "safetensors", table, head), device="cpu")
    assert_same(model.state_dict(), {"table.weight": table, "head.weight": head})
    assert (model.head.weight is model.table.weight) == is_equal


def test_a_head_that_its_user_untied_stays_so(tmp_path):
    model, table = Declaring(), random(50, 8)
    model.head = nn.Linear(8, 50, bias=False)
    lazyload.load_into(model, write(tmp_path, "pt", table, table))
    assert model.head.weight.data_ptr() != model.table.weight.data_ptr()


@needs_lazy_tensors  # an older torch does not show a meta tensor's storage
@pytest.mark.parametrize("saved", ["both", "one", "different"])
def test_any_model_gets_back_the_tie_that_init_empty_weights_undid(tmp_path, saved):
    accelerate = pytest.importorskip("accelerate")

    def new(is_tied=True):
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
        if is_tied:
            model[1].weight = model[0].weight
        return model

    expected = new(is_tied=saved != "different")
    state = {k: v for k, v in expected.state_dict().items() if (saved, k) != ("one", "0.weight")}
    with accelerate.init_empty_weights():
        model = new()
    lazyload.load_into(model, save(state, tmp_path / "a.pt"), device="cpu")
    for each in (model, expected):
        optimizer = torch.optim.Adam(each.parameters(), lr=0.1)
        each(torch.arange(3)).square().sum().backward()
        optimizer.step()
    assert torch.equal(model(torch.arange(5)), expected(torch.arange(5)))
