"""`convert` to the schemes of compressed-tensors, against that package."""

import json
import logging

import pytest
import torch
from compressed import SCHEMES, package_quantized
from safetensors.torch import load_file, save_file
from support import assert_same, cli, load, python, random, refused, save

import lazyload
from lazyload.api.arguments import open_catalog
from lazyload.core.expression import arithmetic
from lazyload.core.slicing import crop
from lazyload.engine import staging
from lazyload.engine.engine import ReadOptions
from lazyload.engine.executor import Executor
from lazyload.engine.progress import Progress
from lazyload.planning.requests import HOST, Request
from lazyload.quantization.compressed import COMPRESSED_SCHEMES
from lazyload.runtime.calculate import calculate
from lazyload.runtime.sink import TensorSink

LAYER = "model.layers.0.self_attn.o_proj"
WEIGHT = f"{LAYER}.weight"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def model(folder, tensors, **config):
    save(tensors, folder / "source" / "pytorch_model.bin")
    (folder / "source" / "config.json").write_text(json.dumps({"model_type": "llama", **config}))
    return folder / "source"


def converted(folder, tensors, scheme, **options):
    (path,) = lazyload.convert(model(folder, tensors), folder / "out", quantize=scheme, **options)
    return load_file(path)


def expected(weight, scheme, layer=LAYER):
    return {f"{layer}.{leaf}": t for leaf, t in package_quantized(weight, scheme).items()}


def awkward(rows, columns, dtype):
    """With rows of every magnitude, groups of zeros, and a scale that rounds to zero."""
    weight = (
        random(rows, columns, dtype=torch.float32, seed=0) * torch.logspace(-9, 3, rows)[:, None]
    )
    weight[:130, :128] = 0
    weight[3], weight[5] = 0, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    weight[-1, -1] = -torch.finfo(dtype).max
    return weight.to(dtype)


@pytest.mark.parametrize("buffer_size", ["32MiB", "64KiB"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_and_scales_equal_the_packages(tmp_path, scheme, dtype, buffer_size):
    """In the small buffer, no block fits, and not even a row of the wide weight."""
    weights = [awkward(1300, 384, dtype), awkward(131, 17 * 1024, dtype)]
    weights.append(awkward(256, 200, dtype).t())
    layers = [f"model.layers.{n}.mlp.down_proj" for n in range(len(weights))]
    tensors = {f"{layer}.weight": weight for layer, weight in zip(layers, weights)}
    wanted = {}
    for layer, weight in zip(layers, weights):
        wanted.update(expected(weight, scheme, layer))
    assert_same(converted(tmp_path, tensors, scheme, buffer_size=buffer_size), wanted)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_cast_comes_first(tmp_path, scheme):
    weight = random(130, 256, dtype=torch.float32)
    wanted = expected(weight.bfloat16(), scheme)
    assert_same(converted(tmp_path, {WEIGHT: weight}, scheme, dtype="bf16"), wanted)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_computed_weight_is_worked_out_once_in_small_blocks(tmp_path, monkeypatch, scheme):
    weight, sizes = random(300, 256, dtype=torch.bfloat16), []
    wanted = expected(weight * 3, scheme)
    stored = open_catalog(save({"w": weight}, tmp_path / "a.pt"), {}).layout.probe.tensors["w"]
    results = COMPRESSED_SCHEMES[scheme].apply(WEIGHT, arithmetic("mul", stored, 3))
    monkeypatch.setattr(staging, "BLOCK_BYTES", 20_000)

    def counting(name, block, operands):
        sizes.append(block.tensor.nbytes)
        calculate(name, block, operands)

    def read(tensors, like):
        requests = [Request(name, tensor, HOST) for name, tensor in tensors.items()]
        targets = {name: torch.empty_like(like[name]) for name in tensors}
        with Executor(requests, ReadOptions(), Progress(), counting) as executor:
            executor.run(requests, TensorSink(list(targets.values())))
        return targets

    assert_same(read(results, wanted), wanted)
    assert (sum(sizes), max(sizes) <= 20_000) == (2 * weight.numel(), True)
    for name, tensor in results.items():
        box = tuple(slice(length // 2, length) for length in tensor.shape)
        part = {name: wanted[name][box].contiguous()}
        assert_same(read({name: crop(tensor, box)}, part), part)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_value_that_is_not_finite_is_refused(tmp_path, scheme, value):
    weight = random(130, 256)
    weight[129, 200] = value
    with refused(f"'{WEIGHT}' holds non-finite values"):
        converted(tmp_path, {WEIGHT: weight}, scheme)
    assert not (tmp_path / "out" / "config.json").exists()


@pytest.mark.parametrize("scheme", ["fp8-block", "w4a16"])
def test_it_imports_no_torch_and_its_output_is_verified(tmp_path, scheme):
    source = model(tmp_path, {WEIGHT: random(4, 128), "lm_head.weight": random(4, 128)})
    code = "import sys, lazyload; lazyload.convert(*sys.argv[1:3], quantize=sys.argv[3])"
    python("-c", f"{code}; assert 'torch' not in sys.modules", source, tmp_path / "out", scheme)
    cli("verify", tmp_path / "out")
    report = json.loads(cli("inspect", source, "--quantize", scheme, "--json").stdout)["target"]
    written = json.loads(cli("inspect", tmp_path / "out", "--json").stdout)
    assert (written["quantize"], written["total_bytes"]) == (scheme, report["bytes_per_gpu"])
    assert list(report["not_quantized"]) == ["lm_head"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_output_loads_and_converts_as_it_is_stored(tmp_path, scheme):
    weight = random(256, 256)
    wanted = expected(weight, scheme)
    converted(tmp_path, {WEIGHT: weight}, scheme)
    assert_same(load(tmp_path / "out", dtype="bf16"), wanted)
    lazyload.convert(tmp_path / "out", tmp_path / "again", max_shard_size=1000)
    assert_same(load(tmp_path / "again"), wanted)
    first, second = (tmp_path / name / "config.json" for name in ("out", "again"))
    assert first.read_text() == second.read_text()
    with refused("already quantized"):
        lazyload.convert(tmp_path / "out", tmp_path / "twice", quantize="w4a16")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_output_is_split_rightly_or_not_at_all(tmp_path, scheme):
    layer = "model.layers.0.self_attn"
    weights = {f"{layer}.{p}_proj": random(256, 256) for p in "qkvo"}
    pytest.importorskip("compressed_tensors")
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    source = model(tmp_path, tensors, num_attention_heads=2, hidden_size=256)
    lazyload.convert(source, tmp_path / "out", quantize=scheme)
    if "fp8" not in scheme:
        with refused("no rule for"):
            load(tmp_path / "out", 1, world_size=2)
        return
    second = load(tmp_path / "out", 1, world_size=2)
    wanted = expected(weights[f"{layer}.q_proj"][128:], scheme, f"{layer}.q_proj")
    assert_same({name: second[name] for name in wanted}, wanted)


def test_each_scheme_is_another_conversion(tmp_path):
    source = model(tmp_path, {WEIGHT: random(4, 128)})
    lazyload.convert(source, tmp_path / "out", quantize="fp8")
    with refused("--force"):
        lazyload.convert(source, tmp_path / "out", quantize="fp8-block")


def test_the_layers_that_are_left_are_named_with_reasons(tmp_path, caplog):
    shapes = {
        "self_attn.q_proj": (128, 128),
        "self_attn.k_proj": (128, 96),
        "self_attn.o_proj": (100, 128),
        "mlp.gate_proj": (192, 128),
        "mlp.up_proj": (192, 128),
        "mlp.gate": (4, 128),
        "mlp.c_fc": (128, 128),
        "mlp.new": (128, 128),
    }
    tensors = {f"model.layers.0.{name}.weight": random(*shape) for name, shape in shapes.items()}
    with caplog.at_level(logging.WARNING):
        lazyload.convert(model(tmp_path, tensors), tmp_path / "out", quantize="fp8-block")
    kept = [name for name in tensors if name != WEIGHT]
    assert_same(load(tmp_path / "out", include=kept), {name: tensors[name] for name in kept})
    for phrase in (
        "q_proj (vLLM fuses them with a layer that is left)",
        "k_proj (columns are no multiple of 128)",
        "up_proj (vLLM fuses them, and their rows are no multiple of 128)",
        "gate (routers)",
        "c_fc (GPT-2's Conv1D",
        "new (not known to be linear",
    ):
        assert phrase in caplog.text


@pytest.mark.parametrize(
    ("tensors", "config", "phrase"),
    [
        ({}, {"model_type": None}, "no config.json of a transformers model.*--config"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "already quantized"),
        ({}, {"text_config": {"quantization_config": {"bits": 4}}}, "already quantized"),
        ({WEIGHT: torch.ones(4, 128, dtype=torch.int8)}, {}, r"already quantized \(int8\)"),
        ({f"{WEIGHT}.quant_state.bitsandbytes__nf4": torch.ones(3)}, {}, "already quantized"),
        ({WEIGHT: torch.ones(4, 128).double()}, {}, "float64. Pass --dtype"),
        ({WEIGHT: torch.ones(4, 100)}, {}, "no layer of it can be.*no multiple of 128"),
        (
            {"model.layers.0.mlp.experts.0.w2.weight": torch.ones(4, 96)},
            {},
            "experts are quantized",
        ),
        ({}, {"model_type": "nomic_bert"}, "transformers rearranges"),
    ],
)
def test_a_model_that_cannot_be_quantized_is_refused(tmp_path, tensors, config, phrase):
    source = model(tmp_path, {WEIGHT: random(4, 128), **tensors}, **config)
    with refused("can't be quantized to w4a16", phrase):
        lazyload.convert(source, tmp_path / "out", quantize="w4a16")
    assert not (tmp_path / "out").exists()


def test_a_destination_without_a_config_is_refused(tmp_path):
    source = model(tmp_path, {WEIGHT: random(4, 128)})
    save_file({WEIGHT: random(4, 128)}, source / "alone.safetensors")
    with refused("no config.json"):
        lazyload.convert(source / "alone.safetensors", tmp_path / "out", quantize="fp8")
    (source / "alone.safetensors").unlink()
    for name, options in (("a.safetensors", {}), ("out", {"format": "pt"})):
        with refused("writes a folder of safetensors"):
            lazyload.convert(source, tmp_path / name, quantize="fp8", **options)
    with refused("--world-size 1"):
        lazyload.convert(source, tmp_path / "out", quantize="fp8", world_size=2)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_loading_calls_point_to_convert(tmp_path, scheme):
    source = model(tmp_path, {WEIGHT: random(4, 128)})
    for call in (
        lambda: load(source, quantize=scheme),
        lambda: list(lazyload.iter_tensors(source, quantize=scheme)),
        lambda: lazyload.load_into(torch.nn.Linear(1, 1), source, quantize=scheme),
    ):
        with refused(f"lazyload convert .* --quantize {scheme}"):
            call()
