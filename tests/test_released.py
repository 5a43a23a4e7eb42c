"""What programs, scripts and stored files may rely on, since a release had it."""

import ast
import importlib
import inspect
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import (
    ROOT,
    assert_same,
    cut,
    environment,
    flip_byte_of,
    glm_quantized,
    load,
    needs_lazy_tensors,
    save,
    torch_load,
)

import lazyload
from lazyload.cli import main

CHOICE = "key=None rules=None include=None exclude=None rename=None variant=None"
READING = "verify=True io='auto' buffer_size='32MiB' progress=None"
TARGET = "world_size=None dtype=None quantize=None"
LOADING = f"rank=None * device=None {TARGET} {CHOICE} {READING}"
TURNS = "group=None concurrency=1 timeout=600"
# Those before the star may be given by position.
RELEASED = {
    "lazyload:load_tp_checkpoint": f"path {LOADING} {TURNS}",
    "lazyload:load_into": f"model path {LOADING} {TURNS} strict=True",
    "lazyload:iter_tensors": f"path {LOADING}",
    "lazyload:lazy_state_dict": f"path rank=None * world_size=None dtype=None {CHOICE} {READING}",
    "lazyload:from_pretrained": f"cls path=None * *args {READING} **kwargs",
    "lazyload:open_checkpoint": f"path * {CHOICE}",
    "lazyload:convert": f"source destination * {TARGET} {CHOICE} {READING} format='safetensors' "
    "max_shard_size=None force=False",
    "lazyload:load": f"f map_location=None * weights_only=True {READING}",
    "lazyload:patch": f" * {READING}",
    "lazyload:save": "state path * dtype=None quantize=None max_shard_size=None force=False "
    "group=None timeout=600 buffer_size='32MiB' progress=None",
    "lazyload:Checkpoint.tensors": "self rank=0",
    "lazyload:CheckpointError": "message",
    "lazyload:LoadReport": "missing_keys unexpected_keys",
    "lazyload:Replicate": "",
    "lazyload:Split": "axis parts=(1,)",
    "lazyload.cli:main": "arguments=None",
    "lazyload.errors:CheckpointError": "message",
    "lazyload.rules:Replicate": "",
    "lazyload.rules:Split": "axis parts=(1,)",
    "lazyload.rules:Unsettled": "reason",
    "lazyload.layouts.base:Layout": "folder query",
    "lazyload.layouts.base:by_heads": "heads source parts=(1,)",
    "lazyload.layouts.base:count_ranks": "folder found file_name * *recorded",
}
VLLM_OPTIONS = {
    **{"verify": False, "io": "pread", "buffer_size": "1MiB", "progress": False},
    **{"path": "a", "key": "a", "include": "a", "exclude": "b", "rename": {}, "variant": "a"},
    "enable_weights_track": True,
}

STORED = ROOT / "tests" / "format-1"
UP, DOWN = torch.arange(32.0).view(8, 4).half(), torch.arange(16.0).view(4, 4).half()
WHOLE = {"norm": torch.ones(4), "a.up_proj.weight": UP, "a.down_proj.weight": DOWN}
WHOLE["tied"] = WHOLE["norm"]
# Each stored output's degree, its bits if quantized, and whether its source had the tie.
OUTPUTS = {
    "safetensors": (2, None, True),
    "pt": (2, None, True),
    "one-file.safetensors": (1, None, True),
    "indexed": (1, None, True),
    "witness": (2, None, False),
    "witness-pt": (2, None, False),
    "int8": (2, 8, True),
    "int4-pt": (2, 4, True),
}


def written(argument):
    stars = {argument.VAR_POSITIONAL: "*", argument.VAR_KEYWORD: "**"}.get(argument.kind, "")
    default = "" if argument.default is argument.empty else f"={argument.default!r}"
    return f"{stars}{argument.name}{default}"


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_keep_their_arguments(path):
    module, names = path.split(":")
    call = importlib.import_module(module)
    for name in names.split("."):
        call = getattr(call, name)
    assert module != "lazyload" or names.split(".")[0] in lazyload.__all__
    arguments = inspect.signature(call).parameters.values()
    by_position, _, by_name = (part.split() for part in RELEASED[path].partition(" * "))
    positional = [written(a) for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]
    assert positional[: len(by_position)] == by_position
    found = set(map(written, arguments))
    assert set(by_name) <= found
    added = found - {*by_position, *by_name}
    assert all("=" in argument or "*" in argument for argument in added)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save({"model": WHOLE, "ema": {"w": UP + 1}, "step": 7}, "model.pt")
    rules = {"*.up_proj.*": {"axis": 0, "parts": [1, 1]}, "*.down_proj.*": {"axis": 1}}
    (tmp_path / "rules.json").write_text(json.dumps({**rules, "*": "replicate"}))
    (tmp_path / "variants").mkdir()
    save_file({"w": UP}, "variants/model.fp16.safetensors")
    save_file({"w": DOWN}, "variants/model.safetensors")
    return tmp_path


def test_results_keep_their_attributes(folder):
    checkpoint = lazyload.open_checkpoint("model.pt")
    assert isinstance(checkpoint, lazyload.Checkpoint)
    assert (checkpoint.world_size, checkpoint.passed_over) == (1, {"ema": 1})
    assert checkpoint.metadata["step"] == 7
    info = checkpoint.tensors(rank=0)["a.up_proj.weight"]
    assert (info.dtype, info.shape, info.nbytes) == tuple(info) == ("float16", (8, 4), 64)
    report = lazyload.load_into(torch.nn.Linear(1, 1, False), "model.pt", key="ema", strict=False)
    assert (report.missing_keys, report.unexpected_keys) == tuple(report) == (["weight"], ["w"])
    assert lazyload.convert("model.pt", folder / "out") == [folder / "out" / "model.safetensors"]
    split = lazyload.Split(1, [2, 1])
    assert (split.axis, split.parts) == (1, (2, 1))
    assert issubclass(lazyload.CheckpointError, RuntimeError)


@needs_lazy_tensors
def test_a_lazy_state_dict_is_a_dict_and_a_context_manager(folder):
    with lazyload.lazy_state_dict("model.pt") as state:
        assert isinstance(state, dict)
        assert torch.equal(torch.empty_like(UP).copy_(state["a.up_proj.weight"]), UP)


def rank_of(rank, degree, bits=None):
    up, down = cut(UP, rank, degree, parts=(1, 1)), cut(DOWN, rank, degree, axis=1)
    shard = {**WHOLE, "a.up_proj.weight": up, "a.down_proj.weight": down}
    if not bits:
        return shard
    for name, weight in (("a.up_proj.weight", up), ("a.down_proj.weight", down)):
        shard[name], shard[f"{name}_scale"] = glm_quantized({"dense.weight": weight}, bits).values()
    return shard


def test_a_family_that_was_written_for_a_release_still_loads(tmp_path, monkeypatch):
    from lazyload import layouts
    from lazyload.layouts.base import Layout, count_ranks

    class Parts(Layout):
        family, linear = "Parts", ("*_proj.weight",)

        def __init__(self, folder, query, found):
            super().__init__(folder, query)
            degree = self.settings("config.json")["tp"]
            self.world_size = count_ranks(folder, found, "part{}.pt".format, degree)

        def read_shard(self, rank):
            return self.read_weights(self.folder.file(f"part{rank}.pt"))

        def rule_table(self):
            up, down = lazyload.Split(0, (1, 1)), lazyload.Split(1)
            return {"*.up_proj.*": up, "*.down_proj.*": down, "*": lazyload.Replicate()}

    def detect(folder, query):
        return Parts(folder, query, {int(match[1]) for match in folder.matches(r"part(\d+)\.pt")})

    monkeypatch.setattr(layouts, "FAMILIES", (*layouts.FAMILIES, detect))
    for rank in range(2):
        save(rank_of(rank, 2), tmp_path / f"part{rank}.pt")
    (tmp_path / "config.json").write_text('{"tp": 2}')
    assert_same(load(tmp_path, world_size=1, quantize="int8"), rank_of(0, 1, 8))


def exit_code(command):
    try:
        return main(command.split())
    except SystemExit as stop:
        return stop.code


def test_convert_keeps_its_flags(folder):
    flags = "--world-size 2 --quantize int4 --rules rules.json --format pt --key model"
    assert exit_code(f"convert model.pt out {flags} --no-verify --no-progress") == 0
    assert_same(torch_load("out/1/mp_rank_01_model_states.pt")["module"], rank_of(1, 2, 4))

    flags = "--include a.* --include norm --exclude *down* --rename ^a b --dtype float32"
    sizes = "--max-shard-size 1KB --buffer-size 1MiB --format safetensors"
    assert exit_code(f"convert model.pt out {flags} {sizes} --force") == 0
    expected = {"b.up_proj.weight": UP.float(), "norm": WHOLE["norm"]}
    assert_same(load_file("out/model-00001-of-00001.safetensors"), expected)

    assert exit_code("convert variants one.safetensors --variant fp16") == 0
    assert_same(load_file("one.safetensors"), {"w": UP})


def test_inspect_keeps_its_flags_and_its_json(folder, capsys):
    flags = "--world-size 2 --dtype float16 --quantize int8 --rules rules.json --key model"
    choice = "--include a.* --exclude *down* --rename ^a b"
    assert exit_code(f"inspect model.pt {flags} {choice} --json") == 0
    report = json.loads(capsys.readouterr().out)
    expected = {
        **{"world_size": 1, "quantize": None, "key": "model", "passed_over": {"ema": 1}},
        **{"total_bytes": 64, "rank_bytes": [64], "dtype_bytes": {"float16": 64}},
        "tensors": {"b.up_proj.weight": {"dtype": "float16", "shape": [8, 4], "nbytes": 64}},
    }
    assert {key: report[key] for key in expected} == expected
    assert {"path", "family"} <= set(report)
    target = {"world_size": 2, "dtype": "float16", "quantize": "int8", "bytes_per_gpu": 24}
    assert {key: report["target"][key] for key in target} == target
    assert {"gpu_free_bytes", "gpu_errors", "fits"} <= set(report["target"])

    assert exit_code("inspect variants --variant fp16 --json") == 0
    assert json.loads(capsys.readouterr().out)["tensors"]["w"]["shape"] == [8, 4]


def test_doctor_keeps_its_json(capsys):
    assert exit_code("doctor --json") == 0
    keys = {"python", "lazyload", "extension", "torch", "driver", "host", "cgroup", "shm", "remote"}
    assert keys <= set(json.loads(capsys.readouterr().out))


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("--version", 0),
        ("--help", 0),
        ("verify model.pt --key model --no-progress", 0),
        ("verify variants/model.safetensors", 0),  # it has no checksums
        *((f"inspect model.pt --dtype {name}", 0) for name in ("bfloat16", "float32", "float64")),
        ("verify damaged.pt", 1),
        ("convert damaged.pt out", 1),
        ("convert damaged.pt out --no-verify", 0),
        ("convert model.pt variants", 1),  # it is not empty
        ("inspect absent.pt", 1),
        ("", 2),
        ("inspect model.pt --unknown", 2),
        ("inspect model.pt --rules absent.json", 2),
        ("convert model.pt out --world-size 0", 2),
    ],
)
def test_exit_codes(folder, command, code):
    flip_byte_of(shutil.copy("model.pt", "damaged.pt"), UP)
    assert exit_code(command) == code


def test_a_closed_pipe_gives_the_shells_exit_code(folder):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "lazyload", "inspect", "model.pt"]
    with open(writer, "wb") as output:
        assert subprocess.call(command, stdout=output, env=environment()) == 128 + signal.SIGPIPE


def test_ctrl_c_gives_the_shells_exit_code(folder, server):
    server.answer = lambda request: (process.send_signal(signal.SIGINT), request.serve())
    command = [sys.executable, "-m", "lazyload", "inspect", f"{server.url}/model.pt"]
    with subprocess.Popen(command, env=environment()) as process:
        assert process.wait(60) == 128 + signal.SIGINT


@pytest.mark.parametrize(
    ("table", "module", "function"),
    [
        ("scripts", "lazyload.cli", "main"),
        ('entry-points."vllm.general_plugins"', "lazyload.integrations.vllm", "register"),
    ],
)
def test_entry_points_stay_where_installed_copies_look_for_them(table, module, function):
    entry = f'[project.{table}]\nlazyload = "{module}:{function}"'
    assert entry in (ROOT / "pyproject.toml").read_text()
    spec = importlib.util.find_spec(module)  # read, and not imported, since vLLM may be absent
    statements = ast.parse(spec.loader.get_source(module)).body
    assert function in [getattr(statement, "name", None) for statement in statements]


@pytest.mark.vllm
def test_vllm_finds_the_format_and_it_takes_its_options():
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    config = LoadConfig(load_format="lazyload", model_loader_extra_config=VLLM_OPTIONS)
    assert type(get_model_loader(config)).__module__.startswith("lazyload.")


@pytest.mark.parametrize("name", OUTPUTS)
def test_stored_outputs_still_open(name, tmp_path):
    degree, bits, is_tied = OUTPUTS[name]
    assert lazyload.open_checkpoint(STORED / name).world_size == degree
    assert main(["verify", str(STORED / name)]) == 0
    lazyload.convert(STORED / name, tmp_path / "again")
    for path in (STORED / name, tmp_path / "again"):
        for rank in range(degree):
            shard = load(path, rank)
            assert_same(shard, rank_of(rank, degree, bits))
            assert (shard["tied"] is shard["norm"]) == is_tied


@pytest.mark.parametrize("name", [name for name, (_, bits, _) in OUTPUTS.items() if not bits])
def test_stored_outputs_still_bring_their_rules(name):
    assert_same(load(STORED / name, world_size=1), WHOLE)
    assert_same(load(STORED / name, 3, world_size=4, quantize="int8"), rank_of(3, 4, 8))


def test_every_stored_output_is_tested():
    assert {path.name for path in STORED.iterdir()} == {*OUTPUTS, "saved", "saved.pt"}


def test_what_save_wrote_opens():
    """A new torch wrote these, so on the old stack this also shows that it opens them."""
    saved = torch.load(STORED / "saved.pt")
    for weights in (saved["model"], load(STORED / "saved.pt"), load(STORED / "saved")):
        assert_same(weights, WHOLE)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.zeros(2))])
    state = {"optimizer": optimizer, "step": 0}
    lazyload.load_into(state, STORED / "saved.pt")
    (moments,) = optimizer.state.values()
    assert moments["exp_avg"].tolist() == pytest.approx([0.1, 0.1])
    assert (state["step"], optimizer.param_groups[0]["lr"]) == (7, 0.5)
