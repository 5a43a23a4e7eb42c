"""The CUDA path without a GPU, against standin/libcuda.cpp."""

import json
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import ROOT, cli, python, save_glm, whole_glm

import lazyload

STANDIN = Path(__file__).with_name("standin")
CXX = ["g++", "-std=c++17", "-O1", "-g1", "-fPIC", "-pthread", f"-I{ROOT / 'csrc'}"]
STRICT = ["-Wall", "-Wextra", "-Werror"]


def build_standin(folder, *flags):
    library = folder / "libcuda.so.1"
    link = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run([*CXX, *STRICT, *flags, STANDIN / "libcuda.cpp", *link], check=True)
    return library


def build_package(folder, *flags):
    package = Path(lazyload.__file__).parent
    shutil.copytree(package, folder / "lazyload", ignore=shutil.ignore_patterns("*.so"))
    command = [*CXX, *flags, f"-I{sysconfig.get_paths()['include']}", "-c"]
    sources = (ROOT / "csrc").rglob("*.cpp")
    commands = [[*command, source, "-o", folder / f"{n}.o"] for n, source in enumerate(sources)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))
    link = ["-shared", "-ldl", "-o", folder / "lazyload" / "_native.abi3.so"]
    subprocess.run([*CXX, *flags, *folder.glob("*.o"), *link], check=True)


def run_public_calls(library, package_parent, **options):
    flags = ["-xqs", "-pno:cacheprovider", "-pdriver", "-opythonpath="]
    paths = os.pathsep.join(map(str, [package_parent, STANDIN, ROOT / "tests", ROOT]))
    done = python(
        *("-m", "pytest", *flags, STANDIN / "public_calls.py"),
        cwd=library.parent,
        STANDIN=library,
        PACKAGE=package_parent / "lazyload",
        PYTHONPATH=paths,
        **options,
    )
    assert re.search(r"^\d\d+ passed", done.stdout, re.M)
    assert "skipped" not in done.stdout
    assert "Sanitizer" not in done.stderr


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    return build_standin(tmp_path_factory.mktemp("standin"))


def test_the_public_calls_satisfy_the_strict_driver(standin):
    run_public_calls(standin, Path(lazyload.__file__).parents[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sanitizer", "runtime"), [("address,undefined", "asan"), ("thread", "tsan")]
)
def test_the_public_calls_under_sanitizers(tmp_path, sanitizer, runtime):
    flags = [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    build_package(tmp_path, *flags)
    preloaded = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in (f"lib{runtime}.so", "libstdc++.so")
    ]
    run_public_calls(
        build_standin(tmp_path, *flags),
        tmp_path,
        # Older sanitizers can't place their shadow memory under wide address randomisation.
        prefix=["setarch", platform.machine(), "-R", "env", f"LD_PRELOAD={' '.join(preloaded)}"],
        ASAN_OPTIONS="detect_leaks=0",  # the interpreter's own; the stand-in counts the driver's
        TSAN_OPTIONS="halt_on_error=1",
    )


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ("none", ""),
        ("not pinned", "unpinned"),
        ("half pinned", "crosses the edge"),
        ("pins overlap", "pinned twice"),
        ("not portable", "pinned for another device only"),
        ("device 0's context", "wrong context"),
        ("slot overwritten", "slot reused too early"),
        ("spinning event", "spins"),
        ("not drained", "unpinned while a copy uses it"),
        ("event not destroyed", "leak: an event"),
        ("event outlives its context", "destroyed with an event"),
        ("pin outlives its context", "destroyed with pinned memory"),
        ("left pinned", "leak: pinned memory"),
        ("context left pushed", "leak: a pushed context"),
        ("context not released", "leak: a retained context"),
    ],
)
@pytest.mark.parametrize("direction", ["up", "down"])
def test_the_standin_catches(standin, fault, complaint, direction):
    report = python(STANDIN / "misuse.py", fault, direction, STANDIN=standin).stdout
    assert complaint in report if complaint else report == ""


def test_the_declarations_match_cuda_h():
    include = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")
    if not (include / "cuda.h").exists():
        pytest.skip("no CUDA toolkit is installed")
    check = [*CXX, *STRICT, "-fsyntax-only", f"-I{include}", STANDIN / "against_cuda_h.cpp"]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_make_gpu_imports_no_optional_library():
    script = """import importlib, sys
absent = "accelerate botocore compressed_tensors diffusers hypothesis matplotlib peft transformers"
sys.modules.update(dict.fromkeys(absent.split()))
import test_gpu, benchmarks.suite, benchmarks.trial
list(map(importlib.import_module, benchmarks.suite.LOADERS["lazyload"].modules))"""
    python("-c", script, cwd=ROOT / "tests" / "runtime")


def test_doctor_copies_to_each_gpu_and_back(standin):
    driver = json.loads(cli("doctor", "--json", LD_LIBRARY_PATH=standin.parent).stdout)["driver"]
    assert driver["cuda_version"] == "11.3"
    assert [(gpu["pinned_copy"], gpu["watchdog"]) for gpu in driver["gpus"]] == [
        (True, True),
        (True, False),
    ]


def test_inspect_compares_with_the_gpus_present(standin, tmp_path):
    save_glm(tmp_path, whole_glm(), 4)
    for degree, verdict in ((2, "weights fit the 2 GPUs"), (4, "do not fit the 2 GPUs")):
        done = cli("inspect", tmp_path, "--world-size", degree, LD_LIBRARY_PATH=standin.parent)
        assert verdict in done.stdout


def test_inspect_names_a_gpu_that_refuses_a_context(standin, tmp_path):
    script = """import runpy, driver
driver.cuda.standin_fail(b"cuDevicePrimaryCtxRetain", 1)
runpy.run_module("lazyload", run_name="__main__")"""
    command = "inspect", save_glm(tmp_path, whole_glm(), 4), "--world-size", 2
    report = python("-c", script, *command, STANDIN=standin, cwd=STANDIN).stdout
    assert "GPU 0 can't be used: CUDA error" in report
    assert "do not fit the 1 GPU here" in report
