"""A converted folder stays whole, and usable by the library that wrote it."""

import io
import json
import os
import shutil
import tarfile
import tracemalloc
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same, load, random, refused, save, save_glm, states, whole_glm

import lazyload


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({name: random(2)}, folder / name)
        else:
            (folder / name).write_text(json.dumps({"name": name}))
    return folder


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "in", "model.safetensors", "config.json")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_side_files_travel_and_the_rest_is_listed(source, out, caplog):
    kept = ["LICENSE", "modeling_mine.py", "chat_template.jinja", "1_Pooling/config.json"]
    kept += ["2_Dense/model.safetensors", "a/b/c.txt", "head.pt", "adapter_model.safetensors"]
    dropped = ["optimizer.pt", "model.fp16.safetensors", "pytorch_model.bin", "tf_model.h5", ".env"]
    folders = ["checkpoint-5/model.safetensors", "original/consolidated.00.pth", ".git/HEAD"]
    fill(source, *kept, *dropped, *folders, "__pycache__/modeling_mine.pyc")
    (source / "__init__.py").touch()
    for _ in range(2):
        lazyload.convert(source, out, force=True)
        assert names_in(out) == {*kept, "__init__.py", "config.json", "model.safetensors"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    listed = next(message for message in caplog.messages if message.startswith("left out"))
    assert all(name.partition("/")[0] in listed for name in dropped + folders)
    assert "optimizer.pt (training state)" in listed


def test_a_runs_other_steps_stay_behind(tmp_path, out, caplog):
    run = save_glm(tmp_path / "run", whole_glm(seed=1), 2, tag="100")
    fill(save_glm(run, whole_glm(), 2, tag="200"), "LICENSE", "ema.pt", "200/notes.txt")
    fill(run, "200/zero_pp_rank_0_mp_rank_00_optim_states.pt")
    lazyload.convert(run, out, world_size=1)
    assert names_in(out) == {"LICENSE", "notes.txt", "model.safetensors"}
    assert all(name in caplog.text for name in ("100/", "ema.pt", "optim_states.pt"))
    lazyload.convert(run / "100", tmp_path / "step", world_size=1)
    assert names_in(tmp_path / "step") == {"model.safetensors"}


def test_subfolders_past_the_limits_are_listed(source, out, caplog):
    fill(source, "a/" * 8 + "kept.txt", "a/" * 9 + "deep.txt", "data/0")
    for number in range(1, 10_001):
        os.link(source / "data" / "0", source / "data" / str(number))
    lazyload.convert(source, out)
    assert names_in(out) == {"config.json", "model.safetensors", "a/" * 8 + "kept.txt"}
    assert f"{'a/' * 9}, data/ (past 10,000 names or 8 levels)" in caplog.text


def test_one_file_takes_nothing_along(source, out):
    lazyload.convert(source / "model.safetensors", out)
    assert names_in(out) == {"model.safetensors"}


def test_a_destination_inside_the_source_is_not_copied_into_itself(source):
    for _ in range(2):
        lazyload.convert(source, source / "new", force=True)
        assert names_in(source / "new") == {"config.json", "model.safetensors"}


def test_a_large_side_file_is_streamed(source, out):
    with (source / "table.arpa").open("wb") as file:
        file.truncate(24 << 20)
    tracemalloc.start()
    lazyload.convert(source, out)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (out / "table.arpa").stat().st_size == 24 << 20
    assert peak_bytes < 6 << 20


def test_links_lead_neither_out_of_the_source_nor_out_of_the_destination(source, out, caplog):
    private = fill(source.parent / "private", "key")
    fill(source, "docs/a.txt")
    links = {
        "key": private / "key",
        "all": private,
        "loop": ".",
        "lost": "x",
        "b.txt": "docs/a.txt",
    }
    for name, target in links.items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    lazyload.convert(source, out)
    assert names_in(out) == {"config.json", "model.safetensors", "docs/a.txt", "b.txt"}
    assert "all, key, loop (links that lead outside" in caplog.text
    shutil.rmtree(out / "docs")
    (out / "docs").symlink_to(private)
    with refused("docs is a link that leads outside the destination"):
        lazyload.convert(source, out, force=True)
    assert os.listdir(private) == ["key"]


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_hubs_cache_is_all_links(tmp_path, out, is_shared):
    names = ["model.safetensors", "modeling_mine.py", "1_Pooling/config.json"]
    snapshot = fill(tmp_path / "models--a--b" / "snapshots" / "c0ffee", *names)
    blobs = fill(tmp_path / "models--a--b", "blobs/unused", "refs/main") / "blobs"
    (blobs.parent / "refs" / "main").write_text("c0ffee")
    for number, name in enumerate(names):
        (snapshot / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(blobs / str(number))
        if is_shared:
            stored = tmp_path / "blobs" / f"a{number}" / f"a{number}".ljust(64, "0")
            stored.parent.mkdir(parents=True)
            (blobs / str(number)).rename(stored)
            (blobs / str(number)).symlink_to(os.path.relpath(stored, blobs))
    for secret in ("token", "models--c--d/blobs/0", "blobs/private/key"):
        (snapshot / secret.replace("/", "-")).symlink_to(fill(tmp_path, secret) / secret)
    for path in (snapshot, blobs.parent):
        lazyload.convert(path, out, force=True)
        assert names_in(out) == set(names)


@pytest.mark.parametrize("is_relayed", [False, True])
@pytest.mark.parametrize(
    ("link", "target"),
    [
        ("config.json", "config.json"),
        ("docs/base.json", "config.json"),
        ("model.fp16.safetensors", "model.safetensors"),
    ],
)
def test_force_spares_a_source_that_links_into_the_destination(
    source, out, link, target, is_relayed
):
    fill(out, "model.safetensors")
    for folder in (source, out):
        (folder / "config.json").write_text('{"dtype": "float16"}')
    if is_relayed:
        (out / target).symlink_to((out / target).rename(out.parent / "elsewhere"))
    fill(source, link).joinpath(link).unlink()
    (source / link).symlink_to(os.path.relpath(out / target, (source / link).parent))
    before = (source / link).read_bytes()
    with refused(link, "would change its source"):
        lazyload.convert(source, out, dtype="float32", force=True)
    assert (source / link).read_bytes() == before


def test_force_replaces_a_link_to_the_sources_config_and_not_the_config(source, out):
    (source / "config.json").write_text('{"dtype": "float16"}')
    (fill(out, "notes.txt") / "config.json").symlink_to(source / "config.json")
    lazyload.convert(source, out, dtype="float32", force=True)
    dtypes = [json.loads((f / "config.json").read_text())["dtype"] for f in (source, out)]
    assert dtypes == ["float16", "float32"]


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_shard_size": 1}, {"format": "pt"}])
def test_weights_never_load_without_their_side_files(source, out, monkeypatch, options, replacing):
    """A kill can come between any two renames."""
    side = ["config.json", "tokenizer.json", "z/config.json", "z/model.safetensors"]
    save_file({"a": random(2), "b": random(2)}, fill(source, *side) / "model.safetensors")
    if replacing:
        save_file({"old": random(2)}, fill(out, "config.json") / "model.safetensors")
        (out / "config.json").write_text("{}")
    seen, rename = set(), os.replace

    def look(*paths):
        rename(*paths)
        with suppress(lazyload.CheckpointError):
            if "old" in load(out):
                assert (out / "config.json").read_text() == "{}"
            else:
                assert all((out / n).read_bytes() == (source / n).read_bytes() for n in side)
                seen.add("whole")

    monkeypatch.setattr(os, "replace", look)
    lazyload.convert(source, out, force=True, **options)
    assert seen == {"whole"}


def test_a_tars_names_stay_inside_the_destination(source, tmp_path, caplog):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(source, ".")
        for name in ("../../up.txt", "/root.txt", "a\x1b[2J.txt", "long" * 99):
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    lazyload.convert(tmp_path / "a.tar", tmp_path / "deep" / "out")
    expected = {"config.json", "model.safetensors", "up.txt", "root.txt"}
    assert names_in(tmp_path / "deep") == {f"out/{name}" for name in expected}
    assert "a\\x1b[2J.txt" in caplog.text


def test_force_spares_a_model_that_no_conversion_wrote(tmp_path, out):
    adapter = fill(tmp_path / "adapter", "adapter_model.safetensors", "adapter_config.json")
    before = (fill(out, "model.safetensors") / "model.safetensors").read_bytes()
    with refused("earlier checkpoint"):
        lazyload.convert(adapter, out, force=True)
    assert (out / "model.safetensors").read_bytes() == before


@pytest.fixture
def pipeline(tmp_path):
    root = fill(tmp_path / "in", "README.md", "scheduler/scheduler_config.json", "whole.ckpt")
    fill(root, "unet/diffusion_pytorch_model.fp16.safetensors", "unet/config.json")
    fill(root, "unet/diffusion_pytorch_model.safetensors")
    save({"w": random(2)}, root / "text_encoder" / "pytorch_model.bin")
    index = dict.fromkeys(("scheduler", "text_encoder", "unet"), ("diffusers", "A"))
    (root / "model_index.json").write_text(json.dumps(index))
    return root


def test_a_component_without_the_variant_gives_its_plain_weights(pipeline, out):
    paths = lazyload.convert(pipeline, out, variant="fp16")
    weights = ["text_encoder/model.safetensors", "unet/diffusion_pytorch_model.safetensors"]
    assert paths == [out / name for name in weights]
    others = {
        "README.md",
        "model_index.json",
        "scheduler/scheduler_config.json",
        "unet/config.json",
    }
    assert names_in(out) == {*weights, *others}
    assert_same(
        load(paths[1]), load_file(pipeline / "unet/diffusion_pytorch_model.fp16.safetensors")
    )
    with refused("no variant 'bf16'", "among fp16"):
        lazyload.convert(pipeline, out, variant="bf16")
    with refused("one of its components: text_encoder, unet"):
        lazyload.convert(pipeline, out, world_size=2)
    with refused("source, which is never written"):
        lazyload.convert(pipeline, pipeline, force=True)


def test_a_pipeline_resumes_and_is_replaced_whole(pipeline, out, tmp_path, monkeypatch):
    rename = os.replace

    def failing(old, new):
        if new.name == "diffusion_pytorch_model.safetensors":
            raise OSError(28, "No space left on device")
        rename(old, new)

    with monkeypatch.context() as patch, refused("it resumes"):
        patch.setattr(os, "replace", failing)
        lazyload.convert(pipeline, out)
    assert os.listdir(out) == [".lazyload-unfinished"]
    finished = states(out.rglob("*.done"))
    assert states(lazyload.convert(pipeline, out)) == finished
    for folder in (out, tmp_path / "fresh"):
        lazyload.convert(pipeline, folder, max_shard_size="1MB", force=True)
    assert names_in(out) == names_in(tmp_path / "fresh")
    assert "unet/diffusion_pytorch_model.safetensors.index.json" in names_in(out)


CODE = """class Model:\r
    _keep_in_fp32_modules = [\r
        "wo",  # not "router"\r
    ]\r
    _keep_in_fp32_modules_strict = ["gate.bias"]\r
raise SystemExit\r
"""
OWN_CODE = {"auto_map": {"AutoModel": "modeling_mine.Model"}}


@pytest.mark.parametrize(
    ("config", "stored", "dtype", "spared"),
    [
        (OWN_CODE, torch.float32, torch.float16, {"a.wo.weight", "a.gate.bias"}),
        (OWN_CODE, torch.float32, torch.bfloat16, {"a.gate.bias"}),
        ({"_keep_in_fp32_modules": ["wo"]}, torch.float32, torch.float16, {"a.wo.weight"}),
        ({"dtype": "bfloat16"}, torch.bfloat16, torch.float16, {"a.wo.weight", "a.gate.bias"}),
        ({"dtype": "bfloat16"}, torch.float32, torch.float16, set()),
        ({"dtype": "bfloat16"}, torch.bfloat16, torch.float64, set()),
        ({"dtype": "float32"}, torch.bfloat16, torch.float16, set()),
    ],
)
def test_dtype_spares_what_the_folder_keeps_in_float32(source, out, config, stored, dtype, spared):
    weights = {name: random(2, dtype=torch.float32) for name in ("a.wo.weight", "a.gate.bias")}
    weights.update({name: random(99, dtype=stored) for name in ("words.weight", "router.weight")})
    save_file(weights, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps(config))
    (source / "modeling_mine.py").write_text(CODE, "utf-8-sig")
    (path,) = lazyload.convert(source, out, dtype=dtype, rename={"^": "new."})
    expected = {f"new.{n}": t if n in spared else t.to(dtype) for n, t in weights.items()}
    assert_same(load_file(path), expected)
