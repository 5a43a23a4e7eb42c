"""The extension by itself."""

import random
import re
import shutil
import subprocess
import zlib
from array import array

import pytest
from support import ROOT, python

from lazyload import _native

MACHINES = {"this": ("g++", []), "arm": ("aarch64-linux-gnu-g++", ["qemu-aarch64"])}


def test_it_links_only_the_c_and_cxx_runtimes():
    dynamic = subprocess.check_output(["readelf", "-d", _native.__file__], text=True)
    needed = set(re.findall(r"NEEDED.*\[(.*?)\.so", dynamic))
    assert "libc" in needed
    runtimes = {"libc", "libm", "libdl", "libpthread", "libstdc++", "libgcc_s"}
    assert {name for name in needed if not name.startswith("ld-")} <= runtimes


def test_importing_it_opens_no_gpu_library():
    maps = python("-c", "import lazyload._native; print(open('/proc/self/maps').read())").stdout
    assert "_native" in maps
    assert not re.search("libtorch|libcuda|libnccl", maps)


@pytest.mark.parametrize("machine", MACHINES)
def test_every_crc_kernel_agrees_with_zlib(tmp_path, machine):
    compiler, emulator = MACHINES[machine]
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"{compiler} or its emulator is not installed")
    sources = [ROOT / "tests/engine/crc_kernels.cpp", ROOT / "csrc/kernels/crc.cpp"]
    flags = ["-std=c++17", "-O2", "-fPIC", f"-I{ROOT / 'csrc'}", "-static" if emulator else "-pie"]
    subprocess.run([compiler, *flags, *sources, "-o", tmp_path / "crc"], check=True)
    data = bytes(random.Random(0).choices(range(256), k=70_000))
    lines = subprocess.check_output([*emulator, tmp_path / "crc"], input=data).splitlines()
    assert len(lines) > 1000
    for offset, nbytes, *answers in (map(int, line.split()) for line in lines):
        assert answers == [zlib.crc32(data[offset : offset + nbytes])] * 3, (offset, nbytes)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ([90, 0, 64, 0, 11, 0], "reads outside"),
        ([0, 0, 64, 0, 4, 1, 3, 49, 4], "reads outside"),
        ([0, 0, 64, 60, 5, 0], "writes outside"),
        ([0, 0, 64, 0, 4, 1, 3, 4, 31], "writes outside"),
        ([0, 0, 64, 0, 4, 1, 1 << 40, 1 << 40, 0], "too large"),
        ([(1 << 64) - 1, 0, 64, 0, 2, 0], "out of range"),
        ([0, 0, 64, 0, 4, 1, 3], "cut off"),
    ],
)
def test_a_copy_outside_its_ranges_is_refused(words, complaint):
    engine = _native.open_engine(
        [(100, lambda _, nbytes: bytes(nbytes))], b"", 0, 1, 1 << 20, False, False
    )
    with pytest.raises(ValueError, match=complaint):
        _native.run(engine, array("Q", words).tobytes(), b"", _native.null_sink(), print)
