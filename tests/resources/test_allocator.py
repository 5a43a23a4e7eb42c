"""The check of the fit, on a made-up GPU. test_gpu.py has the real allocator."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import refused

from lazyload.resources.fit import check_fit
from lazyload.runtime import devices

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def needs(monkeypatch):
    """Of one rank on a GPU of 80 GiB. All that its allocator has cached lies in split segments."""

    def needs(sizes, free, reserved=0, allocated=0, fraction=1.0):
        kinds = {"reserved": reserved, "allocated": allocated}
        kinds["inactive_split"] = reserved - allocated
        answers = {
            "current_stream": SimpleNamespace(cuda_stream=0),
            "device": nullcontext(),
            "get_device_properties": SimpleNamespace(is_integrated=False),
            "get_per_process_memory_fraction": fraction,
            "mem_get_info": (free, 80 * GIB),
            "memory_stats": {f"{kind}_bytes.all.current": n for kind, n in kinds.items()},
        }
        with monkeypatch.context() as patch:
            for name, answer in answers.items():
                patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer, raising=False)
            patch.setattr(devices, "native", SimpleNamespace(gpu_uuid=lambda index: b"gpu"))
            return devices.memory_needs(SimpleNamespace(allocations={"cuda:0": sizes}))

    return needs


def check(*needs_of_ranks):
    check_fit("model.pt", dict(enumerate(needs_of_ranks)), lambda share: "")


def test_free_blocks_of_split_segments_count_as_free(needs):
    gpu = {"free": GIB, "reserved": 79 * GIB, "allocated": GIB}
    check(needs([GIB] * 30, **gpu))
    check(needs([GIB] * 79, **gpu))
    with refused("needs 80.00 GiB of GPU memory", "79.00 GiB is free"):
        check(needs([GIB] * 80, **gpu))


def test_tensors_in_a_cached_segment_need_no_segments_of_their_own(needs):
    check(needs([11 * MIB] * 100, free=0, reserved=1100 * MIB))
    with refused("does not fit"):
        check(needs([11 * MIB] * 101, free=0, reserved=1100 * MIB))


def test_ranks_on_one_gpu_each_have_their_own_cache(needs):
    gpu = {"free": 10 * GIB, "reserved": 35 * GIB}
    check(needs([40 * GIB], **gpu), needs([40 * GIB], **gpu))
    with refused("together need 81.00 GiB", "80.00 GiB is free", "set_device"):
        check(needs([40 * GIB], **gpu), needs([41 * GIB], **gpu))


def test_a_memory_fraction_limits_each_process_by_itself(needs):
    gpu = {"free": 80 * GIB, "fraction": 0.25}
    check(needs([20 * GIB], **gpu), needs([20 * GIB], **gpu))
    with refused("rank 1 needs 21.00 GiB", "memory fraction", "20.00 GiB is free"):
        check(needs([GIB], **gpu), needs([21 * GIB], **gpu))


def test_what_was_cached_before_a_fraction_was_set_is_still_free(needs):
    gpu = {"free": 40 * GIB, "reserved": 40 * GIB, "allocated": GIB, "fraction": 0.25}
    check(needs([39 * GIB], **gpu))
    with refused("39.00 GiB is free"):
        check(needs([40 * GIB], **gpu))
