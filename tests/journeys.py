"""What users do with a GPU, from end to end. The real one runs these, and so does the stand-in."""

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same, cli, random, save, torch_load

import lazyload

SCRIPT = """import sys, torch, support
device, path = sys.argv[1:]
model = torch.nn.Linear(3000, 2000, bias=False).to(device)
model.load_state_dict(torch.load(path, map_location=device)["model"])
print(model.weight.device.type, model.weight.double().sum().item())
"""


def run_a_script(folder, device, preamble=""):
    weight = torch.randint(9, (3000, 2000)).half().t()
    path = save({"model": {"weight": weight}}, folder / "last.pt")
    (folder / "script.py").write_text(preamble + SCRIPT)
    printed = cli("run", folder / "script.py", device, path).stdout
    assert printed.split()[:2] == [device, str(weight.double().sum().item())]
    return printed


def load_and_save_a_pretrained_model(folder, device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    if not transformers.utils.is_accelerate_available():  # one device needs nothing of it
        check = "transformers.integrations.accelerate.is_accelerate_available"
        monkeypatch.setattr(check, lambda: True)
    model_class = transformers.MixtralForCausalLM
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 999}
    model_class(transformers.MixtralConfig(**sizes)).save_pretrained(folder / "first")
    options = {"dtype": torch.bfloat16, "device_map": device}
    model = lazyload.from_pretrained(model_class, folder / "first", **options)
    expected = model_class.from_pretrained(folder / "first", **options)
    assert {tensor.device.type for tensor in model.parameters()} == {device}
    assert_same(model.state_dict(), expected.state_dict())
    lazyload.save(model, folder / "ours")
    expected.save_pretrained(folder / "theirs")
    assert_same(*(load_file(folder / name / "model.safetensors") for name in ("ours", "theirs")))


def training_state(device):
    model = torch.nn.Sequential(torch.nn.Linear(900, 1500), torch.nn.Linear(1500, 3)).to(device)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 0}


def train(state, device):
    for _ in range(2):
        batch = random(4, 900, dtype=torch.float32, seed=state["step"]).to(device)
        state["optimizer"].zero_grad()
        state["model"](batch).square().mean().backward()
        state["optimizer"].step()
        state["step"] += 1


def save_and_resume_training(folder, device):
    """From our file and from torch's, the next steps give the weights of the run that went on."""
    state = training_state(device)
    train(state, device)
    lazyload.save(state, folder / "ours.pt")  # the last step may still be queued
    plain = {key: state[key].state_dict() for key in ("model", "optimizer")}
    save({**plain, "step": 2}, folder / "torchs.pt")
    assert_same(torch_load(folder / "ours.pt")["model"], plain["model"])
    train(state, device)
    for name in ("ours.pt", "torchs.pt"):
        resumed = training_state(device)
        lazyload.load_into(resumed, folder / name)
        assert {own["exp_avg"].device.type for own in resumed["optimizer"].state.values()} == {
            device
        }
        train(resumed, device)
        assert_same(resumed["model"].state_dict(), state["model"].state_dict())
