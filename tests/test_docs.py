"""The examples in the docs and in examples/, on tiny checkpoints under the names that they use."""

import ast
import inspect
import json
import re
import shlex
import tarfile

import pytest
import torch
from ranks import free_port
from safetensors.torch import load_file
from support import (
    ROOT,
    assert_same,
    code_blocks,
    cut,
    glm_quantized,
    glm_rank,
    load,
    module_of,
    needs_lazy_tensors,
    python,
    random,
    save,
    save_glm,
    shard_path,
    torch_load,
    whole_glm,
)

import lazyload
from lazyload import layouts

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open("glm-130b-sat.tar.part_aa", "w") as tar:
        tar.add(save_glm("glm-130b-sat", whole_glm(), 8))
    weights = {"0.gate_up.weight": random(8, 3), "0.down.weight": random(3, 4), "norm.w": random(3)}
    save(weights, "model.pt")
    (tmp_path / "rules.json").write_text(code_blocks("docs/cli.md", "json")[0])
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def run_commands(page):
    """Returns what the page's commands print, but for those that install, build or measure."""
    starts = {
        "lazyload": ["-m", "lazyload"],
        "torchrun": ["-m", "torch.distributed.run", f"--master_port={free_port()}"],
        "python": [],
    }
    lines = "".join(code_blocks(page, "sh")).splitlines()
    commands = (shlex.split(line, comments=True) for line in lines if "benchmarks." not in line)
    return [python(*starts[first], *rest).stdout for first, *rest in commands if first in starts]


def test_the_readmes_command(folder):
    run_commands("README.md")
    assert_same(load_file("model.safetensors"), torch_load("model.pt"))


def test_the_command_lines_examples(folder):
    _, inspected, verified, doctor, _ = run_commands("docs/cli.md")
    assert "On 4 GPUs, int4: " in inspected
    assert "in 8 files match their checksums" in verified
    assert torch.__version__ in json.dumps(json.loads(doctor))
    half = load_file("halves/rank-00001-of-00002.safetensors")
    assert torch.equal(half["0.down.weight"], torch_load("model.pt")["0.down.weight"][:, 2:])


def test_the_examples_of_unchanged_scripts(folder):
    weights = {"weight": random(2100, 1000)}
    save(weights, "last.pt")
    script = "import os, sys, torch; os.write(1, b'%d ' % len(torch.load(sys.argv[2])['weight']))"
    (folder / "train.py").write_text(script)
    assert run_commands("docs/run.md") == ["2100 ", "2100 ", "2100 2100 "]
    scope = {}
    exec(code_blocks("docs/run.md", "python")[0], scope)
    assert_same(scope["checkpoint"], weights)


def test_the_examples_of_converting(folder):
    run_commands("docs/convert.md")
    assert_same(load_file("glm-whole/model-00001-of-00001.safetensors"), whole_glm())
    assert_same(torch_load(shard_path("glm-pt", 3))["module"], glm_rank(whole_glm(), 3, 4))


def test_the_commands_for_glm(folder):
    assert "in 8 files match their checksums" in run_commands("docs/glm-130b.md")[0]
    expected = glm_quantized(glm_rank(whole_glm(), 3, 4), 4)
    assert_same(torch_load(shard_path("glm-int4", 3))["module"], expected)


def test_the_generate_script_says_its_sentence_from_int4_on_four_ranks(folder):
    assert run_commands("docs/turns.md")[-1] == "Four ranks, one host, and no exit code -9.\n"


def test_the_readmes_line_for_glm(folder):
    expected = load("glm-130b-sat", 1, world_size=4, quantize="int4")
    line = re.search(r"`(lazyload.load_into.*glm-130b-sat.*)`", (ROOT / "README.md").read_text())
    model = module_of(expected, "meta")
    exec(line[1], {"lazyload": lazyload, "model": model, "rank": 1})
    assert_same(model.state_dict(), expected)


def test_the_interfaces_examples(folder):
    scope = {}
    exec("".join(code_blocks("docs/api.md", "python")), scope)
    whole = load("model.pt")["0.gate_up.weight"]
    assert torch.equal(scope["weights"]["0.gate_up.weight"].cpu(), whole[[2, 3, 6, 7]])


@needs_lazy_tensors
def test_the_example_of_lazy_tensors(folder):
    scope = {}
    exec(code_blocks("docs/lazy.md", "python")[0], scope)
    assert torch.equal(scope["shard"], torch_load("model.pt")["0.down.weight"][:, 2:].t().float())


def test_the_readmes_fine_tune(folder):
    pytest.importorskip("transformers")
    from tiny_models import save_tiny

    (script,) = (block for block in code_blocks("README.md", "python") if "fully_shard" in block)
    (command,) = (block for block in code_blocks("README.md", "console") if "finetune" in block)
    _, _, *arguments, name = command.split()
    (folder / "finetune.py").write_text(script)
    model, tokens = (
        save_tiny("MixtralForCausalLM", name).from_pretrained(name),
        torch.arange(8)[None],
    )
    launch = "-m", "torch.distributed.run", f"--master_port={free_port()}"
    printed = python(*launch, *arguments, name).stdout
    assert printed.count(f"loss {model(input_ids=tokens, labels=tokens).loss.item():.4f}") == 3


def test_the_example_of_peft(folder):
    peft = pytest.importorskip("peft")
    from tiny_models import save_tiny

    config = peft.LoraConfig(init_lora_weights=False)
    saved = peft.get_peft_model(
        save_tiny("LlamaForCausalLM", "base").from_pretrained("base"), config
    )
    saved.save_pretrained("adapter")
    scope = {}
    exec(code_blocks("docs/finetune.md", "python")[0], scope)
    assert_same(scope["model"].state_dict(), saved.state_dict())


def test_the_example_of_a_new_family(tmp_path, monkeypatch):
    scope, whole = {}, {"0.qkv.weight": random(12, 4), "0.out.weight": random(4, 4)}
    exec(code_blocks("docs/families.md", "python")[0], scope)
    monkeypatch.setattr(layouts, "FAMILIES", (*layouts.FAMILIES, scope["detect"]))
    for rank in range(2):
        shard = {name: cut(t, rank, 2, axis) for axis, (name, t) in enumerate(whole.items())}
        save(shard, tmp_path / f"part{rank}.pt")
    (tmp_path / "config.json").write_text(json.dumps({"tp": 2, "heads": 2}))
    assert_same(load(tmp_path, world_size=1), whole)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


def test_the_manual_gives_each_option_its_default():
    rows = re.findall(r"^\| (`.*?`) \| `(.*?)` \|", (ROOT / "docs/api.md").read_text(), re.M)
    stated = {name: text for names, text in rows for name in re.findall(r"`(\w+)`", names)}
    for name, argument in inspect.signature(lazyload.load_tp_checkpoint).parameters.items():
        assert name == "path" or ast.literal_eval(stated[name]) == argument.default


def test_the_example_of_resuming(folder):
    saved = torch.nn.Linear(8, 2)
    optimizer = torch.optim.AdamW(saved.parameters(), lr=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    parts = {"model": saved, "optimizer": optimizer, "scheduler": scheduler}
    save({**{key: part.state_dict() for key, part in parts.items()}, "step": 9}, "checkpoint.pt")
    scope = {}
    exec(code_blocks("docs/resume.md", "python")[0], scope)
    assert_same(scope["model"].state_dict(), saved.state_dict())
    assert (scope["step"], scope["scheduler"].step_size) == (9, 3)
    assert scope["optimizer"].param_groups[0]["lr"] == 0.5


def test_the_example_of_saving(folder):
    scope = {}
    exec(code_blocks("docs/save.md", "python")[0], scope)
    assert_same(load_file("weights.safetensors"), scope["model"].bfloat16().state_dict())
