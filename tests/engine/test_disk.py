"""The memory that reads past the page cache and windows hold together, and that writes leave."""

import mmap

import pytest
import torch
from support import in_mount, python, save

from benchmarks.measure import MIB, ROOT

PEAKS = """import os, sys, pathlib, torch, lazyload
from benchmarks.measure import drop_half, measured, set_cache
path = pathlib.Path(sys.argv[1])
os.sched_getaffinity = lambda _: range(64)
for dtype in (torch.float16, torch.bfloat16):
    weight = torch.nn.Parameter(torch.zeros(64 << 20, dtype=dtype))
    model = torch.nn.ParameterDict({"weight": weight})
    lazyload.load_into(model, path)  # for its imports
    for cache in ("warm", "cold", "half"):
        set_cache(path, cache != "cold")
        if cache == "half":
            drop_half(path)
        with measured() as result:
            lazyload.load_into(model, path)
        print(result["rss_bytes"])"""


def test_slots_and_windows_together_stay_within_the_buffer(tmp_path):
    path = save({"weight": torch.ones(64 * MIB, dtype=torch.float16)}, tmp_path / "a.pt")
    peaks = list(map(int, python("-c", PEAKS, path, cwd=ROOT).stdout.split()))
    assert len(peaks) == 6
    assert max(peaks) <= 32 * MIB, [peak >> 20 for peak in peaks]


# cachestat(2) counts one file's pages, whatever else the machine writes.
DIRTY = """import ctypes, pathlib, sys, torch, lazyload
from concurrent.futures import ThreadPoolExecutor, wait
folder, below = map(pathlib.Path, sys.argv[1:])
values, peak = torch.ones(200_000, dtype=torch.uint8), 0
state = {str(n): values[n : n + 100_000] for n in range(1500)}
saving = ThreadPoolExecutor().submit(lazyload.save, state, folder / "a.pt")
while wait([saving], 0.005).not_done:
    try:
        for file in [path.open() for path in below.rglob("*") if path.is_file()]:
            whole, pages = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
            ctypes.CDLL(None).syscall(451, file.fileno(), whole, pages, 0)
            peak = max(peak, pages[1] + pages[2])
    except FileNotFoundError:
        pass
saving.result()
print(peak)"""


@pytest.mark.parametrize("is_overlay", [False, True])
def test_a_save_of_short_tensors_leaves_few_pages_dirty(tmp_path, is_overlay):
    folders = lower, upper, work, merged = [tmp_path / name for name in "luwm"]
    for folder in folders:
        folder.mkdir()
    options = f"lowerdir={lower},upperdir={upper},workdir={work}"
    prefix = in_mount(merged, "overlay", options) if is_overlay else ()
    pages = int(python("-c", DIRTY, merged if is_overlay else upper, upper, prefix=prefix).stdout)
    if not pages:
        pytest.skip("no dirty pages can be counted here: that takes a disk, and Linux 6.5")
    assert pages * mmap.PAGESIZE <= 64 * MIB
