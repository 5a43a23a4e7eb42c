"""verify reads all of a checkpoint, with the training state that a load passes over."""

import os
import pickle
from argparse import Namespace

import pytest
import torch
from support import flip_byte_of, random, save

from lazyload.cli import main

WEIGHTS = {"w": random(9)}
TRAINER = {"pytorch_model.bin": WEIGHTS}
ENGINE = {"global_step5/mp_rank_00_model_states.pt": {"module": WEIGHTS}}
MEGATRON = {"mp_rank_00/model_optim_rng.pt": {"model": WEIGHTS, "args": Namespace()}}


@pytest.fixture
def verify(capsys):
    def run(path):
        status = main(["verify", str(path)])
        lines = capsys.readouterr().out.replace(str(path), "").splitlines()
        return status, "\n".join(line for line in lines if not line.startswith("ok"))

    return run


def fill(folder, files):
    for name, payload in files.items():
        save(payload, folder / name)
    if (folder / "global_step5").exists():
        (folder / "latest").write_text("global_step5")


@pytest.mark.parametrize("fault", ["flipped", "cut"])
@pytest.mark.parametrize(
    ("files", "name"),
    [
        (TRAINER, "optimizer.pt"),
        (TRAINER, "rng_state_1.pth"),
        (TRAINER, "random_states_0.pkl"),
        (ENGINE, "global_step5/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        (ENGINE, "scheduler.pt"),
        (MEGATRON, "mp_rank_00/distrib_optim.pt"),
    ],
)
def test_damaged_training_state_fails(tmp_path, verify, files, name, fault):
    moment = random(999)
    fill(tmp_path, {**files, name: {"state": {0: {"exp_avg": moment}}}})
    status, printed = verify(tmp_path)
    assert status == 0
    assert "in 2 files match" in printed
    flip_byte_of(tmp_path / name, moment) if fault == "flipped" else os.truncate(
        tmp_path / name, 999
    )
    status, printed = verify(tmp_path)
    assert status == 1
    assert f"DAMAGED    /{name}" in printed
    assert "1 of 2 files damaged" in printed


@pytest.mark.skipif(torch.__version__ < "2.3", reason="this torch saves only in a process group")
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("folder", ["", "optimizer_0"])
@pytest.mark.parametrize("fault", ["tensor", "value", "lost"])
def test_every_entry_of_a_distributed_checkpoint_is_read(tmp_path, verify, folder, fault):
    from torch.distributed import checkpoint

    moment = random(999)
    state = {"optimizer": {"exp_avg": moment, "groups": {"name": "first-group"}}}
    fill(tmp_path, TRAINER if folder else {})
    checkpoint.save({**state, "model": WEIGHTS}, checkpoint_id=tmp_path / folder)
    assert verify(tmp_path)[0] == 0
    data = tmp_path / folder / "__0_0.distcp"
    if fault == "tensor":
        flip_byte_of(data, moment)
    elif fault == "value":
        data.write_bytes(data.read_bytes().replace(b"first-group", b"first_group"))
    else:
        data.unlink()
    status, printed = verify(tmp_path)
    assert (status, "__0_0.distcp" in printed) == (1, True)
    assert ("optimizer.exp_avg" in printed) == (fault == "tensor")


def test_other_steps_and_weights_are_not_read(tmp_path, verify):
    fill(tmp_path, {**ENGINE, "global_step4/optimizer.pt": WEIGHTS})
    for name in ("global_step4/optimizer.pt", "ema.pt"):
        (tmp_path / name).write_text("damaged")
    (tmp_path / "scaler.pkl").write_bytes(pickle.dumps(1.0))
    status, printed = verify(tmp_path)
    assert status == 0
    assert "skipped    /ema.pt" in printed
    assert "global_step4" not in printed
