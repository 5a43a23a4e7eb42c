"""Reads past the page cache, and the memory that they and the windows hold together."""

import torch
from support import python, save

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
