"""The four commands, as a user sees them."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    assert_same,
    cli,
    environment,
    flip_byte_of,
    glm_rank,
    in_tmpfs,
    python,
    random,
    save,
    save_glm,
    shard_path,
    whole_glm,
    without_test_folders,
)

from lazyload.cli.commands import COMMANDS


@pytest.fixture
def root(tmp_path):
    return save_glm(tmp_path / "glm", whole_glm(layers=3), 4)


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_has_examples(command):
    assert "examples:\n  lazyload " in cli(*command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("inspect nowhere", 1, "nowhere does not exist"),
        ("verify nowhere", 1, "nowhere does not exist"),
        ("convert glm out --world-size 3", 1, "from 4 ranks to 3"),
        ("convert glm glm/latest/out", 1, "can't be written"),
        ("convert glm out.safetensors", 2, "--world-size 1"),
        ("convert glm out --world-size 0", 2, "world_size must be"),
        ("convert glm out --world-size 1 --max-shard-size big", 2, "such as 5GB"),
        ("convert glm out --rules glm/latest", 2, "JSON object"),
        ("convert glm", 2, "required: DEST"),
    ],
)
def test_errors_are_a_few_lines_with_an_exit_code(root, arguments, status, phrase):
    done = cli(*arguments.split(), cwd=root.parent, check=False)
    assert (done.returncode, done.stdout) == (status, "")
    assert phrase in without_test_folders(done.stderr)
    assert "Traceback" not in done.stderr
    assert os.listdir(root.parent) == ["glm"]


def test_convert_with_every_option_that_changes_values(tmp_path):
    weights = {"up": random(8, 3), "norm": random(3)}
    save({"model": {"other": random(1)}, "ema": weights}, tmp_path / "a.pt")
    rules = '{"up": {"axis": 0, "parts": [1, 1]},\r\n"*": "replicate"}'
    (tmp_path / "rules.json").write_text(rules, "utf-8-sig")
    arguments = "convert a.pt out --world-size 2 --dtype fp32 --key ema --rules rules.json"
    printed = cli(*arguments.split(), cwd=tmp_path).stdout.splitlines()
    expected = {"up": weights["up"][[2, 3, 6, 7]].float(), "norm": weights["norm"].float()}
    assert_same(load_file(printed[1].split()[0]), expected)


def test_inspect_folds_repeated_layers(root):
    printed = cli("inspect", root).stdout
    assert re.search(r"family +GLM-130B\ndegree +4 ranks of 40 tensors", printed)
    assert re.search(r"layers\.\*\.attention\.dense\.weight +3 +float16 +\[32, 8\]", printed)
    assert "layers.0" not in printed


def test_inspect_sizes_up_a_target(root):
    report = json.loads(cli("inspect", root, "--json", "--world-size=2", "--dtype=float32").stdout)
    elements = sum(tensor.numel() for tensor in glm_rank(whole_glm(layers=3), 0, 2).values())
    assert (report["world_size"], report["target"]["bytes_per_gpu"]) == (4, 4 * elements)
    assert "On 2 GPUs, int4: " in cli("inspect", root, "--world-size=2", "--quantize=int4").stdout


@pytest.mark.parametrize("cut", [False, True])
def test_verify_lists_each_damaged_file_and_tensor(root, cut):
    assert "in 4 files match their checksums" in cli("verify", root).stdout
    names = [f"transformer.layers.{n}.attention.dense.weight" for n in (0, 2)]
    for rank, name in ((1, names[0]), (1, names[1]), (3, names[1])):
        flip_byte_of(shard_path(root, rank), glm_rank(whole_glm(layers=3), rank, 4)[name])
    if cut:
        os.truncate(shard_path(root, 0), 999)
    done = cli("verify", root, check=False)
    assert done.returncode == 1
    assert [done.stdout.count(name) for name in names] == [1, 2]
    damaged = ["0", "1", "3"] if cut else ["1", "3"]
    assert re.findall(r"^DAMAGED.*mp_rank_0(\d)", done.stdout, re.M) == damaged
    assert f"{len(damaged)} of 4 files damaged" in done.stdout


def test_verify_reads_what_lies_beside_the_weights(tmp_path):
    moment = random(99)
    flip_byte_of(save({"model": {"w": random(9)}, "optimizer": moment}, tmp_path / "a.pt"), moment)
    assert "beside the weights" in cli("verify", tmp_path / "a.pt", check=False).stdout


def test_verify_says_where_there_are_no_checksums(tmp_path):
    save_file({"w": random(9)}, tmp_path / "model.safetensors")
    assert "model.safetensors has no checksums" in cli("verify", tmp_path).stdout


def test_names_from_a_file_send_no_escapes(tmp_path):
    name, weight = "a\x1b[2J\x9b1m\r\u202e", random(99)
    path = save({"model": {name: weight}, name: {"w": random(1)}}, tmp_path / "a.pt")
    flip_byte_of(path, weight)
    for arguments in (
        ["inspect"],
        ["inspect", "--json"],
        ["inspect", "--world-size=2"],
        ["verify"],
    ):
        done = cli(*arguments, path, check=False)
        assert "1b[2J" in done.stdout + done.stderr
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    assert cli("convert", path, tmp_path / "out", check=False).stderr.count("\\x1b[2J") == 2


def test_a_terminal_gets_a_bar_with_speed_and_time_left(root):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "rows", "24", "cols", "100"], stdin=theirs, check=True)
    command = [sys.executable, "-m", "lazyload", "verify", root]
    subprocess.run(command, stderr=theirs, env=environment(), check=True)
    assert re.search(r"verifying: 100%.*<00:00, .*B/s", os.read(ours, 1 << 16).decode())
    os.close(ours)
    os.close(theirs)


def test_doctor_describes_this_machine():
    report = json.loads(cli("doctor", "--json").stdout)
    assert (report["torch"]["version"], report["extension"]["error"]) == (torch.__version__, None)
    assert report["host"]["limit_bytes"] == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


def test_doctor_names_the_remedy_for_a_small_dev_shm():
    printed = cli("doctor", prefix=in_tmpfs("/dev/shm", "64m")).stdout
    assert "free of 64.0 MiB" in printed
    assert "--shm-size" in printed


def test_doctor_reports_when_torch_and_the_extension_are_broken(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('undefined symbol: ncclCommRegister')")
    script = """import sys, lazyload.cli
sys.modules["lazyload._native"] = None
sys.exit(lazyload.cli.main(["doctor"]))"""
    printed = python("-c", script, cwd=tmp_path).stdout
    assert re.search("extension +FAILS to import", printed)
    assert re.search("torch +FAILS to import: .*ncclCommRegister", printed)
    assert "host memory" in printed


def test_a_missing_rule_is_shown_as_a_rules_file_takes_it(tmp_path):
    weights = {"layers.0.up": random(8, 3), "layers.1.up": random(8, 3), "norm": random(3)}
    arguments = ["convert", save(weights, tmp_path / "a.pt"), tmp_path / "out", "--world-size=2"]
    printed = cli(*arguments, check=False).stderr
    assert "Split(" not in printed
    shown = json.loads(printed.partition("--rules:")[2])
    assert list(shown) == ["layers.*.up", "norm"]
    (tmp_path / "rules.json").write_text(json.dumps(dict(zip(shown, [{"axis": 0}, "replicate"]))))
    cli(*arguments, "--rules", tmp_path / "rules.json")
    half = load_file(tmp_path / "out" / "rank-00001-of-00002.safetensors")
    assert torch.equal(half["layers.1.up"], weights["layers.1.up"][4:])


def test_convert_says_what_it_leaves_out_and_that_it_makes_a_folder(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("model", "model.fp16"):
        save_file({name: random(2)}, tmp_path / "in" / f"{name}.safetensors")
    done = cli("convert", "in", "out.pt", "--variant", "fp16", cwd=tmp_path)
    assert "out.pt will be a folder" in done.stderr
    assert re.search(r"left out of .*: model.safetensors \(other variants", done.stderr)
    assert list(load_file(tmp_path / "out.pt" / "model.safetensors")) == ["model.fp16"]
