"""Every vector path, and the scalar one, against torch."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from compressed import SCHEMES, package_quantized
from support import ROOT, raw_bytes

TYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.float64: 4}
CODES = {"int8": 0, "int4": 1, "w8a16": 2, "w4a16": 3, "fp8": 4, "fp8-block": 4}
MACHINES = {"this": ("g++", []), "arm": ("aarch64-linux-gnu-g++", ["qemu-aarch64"])}


@pytest.fixture(scope="module", params=MACHINES)
def run(request, tmp_path_factory):
    """Gives each set of kernels' output."""
    compiler, emulator = MACHINES[request.param]
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"{compiler} or its emulator is not installed")
    program, out = tmp_path_factory.mktemp("build") / "kernels", tmp_path_factory.mktemp("out")
    kernels = [ROOT / f"csrc/kernels/{name}.cpp" for name in ("kernels", "avx2", "avx512", "neon")]
    sources = [Path(__file__).with_name("kernels.cpp"), *kernels]
    flags = ["-std=c++17", "-O2", f"-I{ROOT / 'csrc'}", *(["-static"] if emulator else [])]
    subprocess.run([compiler, *flags, *sources, "-o", program], check=True)
    features = ["asimd"] if emulator else Path("/proc/cpuinfo").read_text().split()
    names = {"avx2": "avx2", "avx512bw": "avx512", "asimd": "neon"}

    def run(operation, values, *arguments, more=b""):
        command = [*emulator, program, out, operation, TYPES[values.dtype], *arguments]
        subprocess.run(list(map(str, command)), input=raw_bytes(values) + more, check=True)
        outputs = {path.name: path.read_bytes() for path in out.iterdir()}
        assert set(outputs) == {"scalar", *(names[f] for f in names if f in features)}
        return outputs.items()

    return run


def every_value(dtype):
    """For the wide types, a million random ones, and those on and beside every tie of float16."""
    halves = torch.arange(-(2**15), 2**15).to(torch.int16)
    if dtype in (torch.float16, torch.bfloat16):
        return halves.view(dtype)
    bits = torch.randint(-(2**31), 2**31, (1_000_003,), generator=torch.Generator().manual_seed(0))
    wide = halves.view(torch.float16).float()
    ties = ((wide[1:] + wide[:-1]) / 2).view(torch.int32)
    values = torch.cat([bits.int(), ties - 1, ties, ties + 1]).view(torch.float32)
    return values if dtype is torch.float32 else values.double() * 1.00000001


@pytest.mark.parametrize(
    ("source", "target"), [(a, b) for a, b in itertools.permutations(TYPES, 2) if TYPES[b] < 4]
)
def test_casts_equal_torchs(run, source, target):
    values = every_value(source)
    expected = values.float().to(target)
    for name, output in run("cast", values, TYPES[target]):
        result = torch.frombuffer(bytearray(output[:-1]), dtype=target)
        assert torch.equal(result.isnan(), values.isnan()), name
        assert raw_bytes(result[~result.isnan()]) == raw_bytes(expected[~values.isnan()]), name
        assert output[-1] == (not (expected.isinf() & values.isfinite()).any()), name


@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("position", [0, 37, 99])
def test_only_a_finite_value_that_rounds_to_infinity_overflows(run, target, position):
    first = torch.tensor(0x477FF000 if target is torch.float16 else 0x7F7F8000, dtype=torch.int32)
    for step in (-1, 0):
        values = torch.tensor([float("inf"), float("nan")] * 50)
        values[position] = -(first + step).view(torch.float32)
        fits = values[position].to(target).isfinite()
        assert fits == (step < 0)
        assert {output[-1] for _, output in run("cast", values, TYPES[target])} == {int(fits)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("bits", [8, 4])
def test_quantizing_equals_torchs_arithmetic(run, dtype, bits):
    values, columns, top = every_value(dtype), 150, 2 ** (bits - 1) - 1
    values = values[values.isfinite()][-150_000:]
    rows = values[: len(values) // columns * columns].view(-1, columns)
    levels = (rows.float() / torch.tensor([0.01])).half().float().round().clamp(-top, top).int()
    levels = levels if bits == 8 else levels[:, 0::2] * 16 + levels[:, 1::2] % 16
    largest, divisors = rows.float().abs().amax(1), torch.full([len(rows)], 0.01)
    for name, output in run("largest", rows, columns):
        assert output == raw_bytes(largest), name
    for name, output in run(
        "quantize", rows, columns, CODES[f"int{bits}"], more=raw_bytes(divisors)
    ):
        assert output == raw_bytes(levels.to(torch.int8)), name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_codes_equal_those_of_compressed_tensors(run, dtype, scheme):
    """Every value among its neighbours, and among strangers, and then quotients on every tie."""
    values = every_value(dtype)
    values = values[values.isfinite()][-64_000:]
    shuffled = values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))]
    top = {"w8a16": 127.5, "w4a16": 7.5}.get(scheme, 448)
    ties = every_value(torch.bfloat16).to(dtype)
    ties = ties[(ties.abs() <= top) & (ties.abs() > 2**-12)]
    ties = torch.stack([ties, torch.full_like(ties, top)], 1).view(-1)  # so that the scale is 1
    values, columns = torch.cat([ties, values, shuffled]), 150 if scheme == "fp8" else 128
    rows = values[: len(values) // columns * columns].view(-1, columns)
    expected = package_quantized(rows, scheme)
    divisors = expected["weight_scale"].float().repeat_interleave(128 if "block" in scheme else 1)
    codes = expected.get("weight_packed", expected.get("weight"))
    more = raw_bytes(divisors[: len(rows)])
    for name, output in run("quantize", rows, columns, CODES[scheme], more=more):
        assert output == raw_bytes(codes), name
