"""Commits one fault against the stand-in, and prints its report."""

import ctypes
import sys
import time
from ctypes import byref, c_size_t, c_void_p

from driver import cuda, report

fault, direction = sys.argv[1:]
slot, target = ctypes.create_string_buffer(b"a" * 63), ctypes.create_string_buffer(64)
contexts, event = [c_void_p(), c_void_p()], c_void_p()
stream = c_void_p(cuda.standin_create_stream(1))


def enter(device):
    cuda.cuDevicePrimaryCtxRetain(byref(contexts[device]), device)
    cuda.cuCtxPushCurrent_v2(contexts[device])


def leave(device):
    if fault != "context left pushed":
        cuda.cuCtxPopCurrent_v2(byref(c_void_p()))
    if fault != "context not released":
        cuda.cuDevicePrimaryCtxRelease_v2(device)


enter(0)
if fault != "not pinned":
    nbytes = c_size_t(32 if fault == "half pinned" else 64)
    cuda.cuMemHostRegister_v2(slot, nbytes, 0 if fault == "not portable" else 1)
if fault == "pins overlap":
    cuda.cuMemHostRegister_v2(byref(slot, 32), c_size_t(16), 1)
if fault != "device 0's context":
    enter(1)
cuda.cuEventCreate(byref(event), 2 if fault == "spinning event" else 3)
cuda.standin_queue_fill(stream, target, c_size_t(64), 300)
if direction == "up":
    cuda.cuMemcpyHtoDAsync_v2(target, slot, c_size_t(64), stream)
else:
    cuda.cuMemcpyDtoHAsync_v2(slot, target, c_size_t(64), stream)
cuda.cuEventRecord(event, stream)
if fault == "slot overwritten":
    slot[0] = b"b"
if direction == "down" and fault == "none":
    time.sleep(0.4)
    assert b"\x55" not in slot.raw, "the bytes came without a wait"
if fault != "not drained":
    cuda.cuEventSynchronize(event)
    assert direction == "up" or fault != "none" or slot.raw == b"\x55" * 64
if fault == "event outlives its context":
    leave(1)
    enter(1)
if fault != "event not destroyed":
    cuda.cuEventDestroy_v2(event)
if fault != "device 0's context":
    leave(1)
if fault == "pin outlives its context":
    leave(0)
    enter(0)
if fault not in ("not pinned", "left pinned"):
    cuda.cuMemHostUnregister(slot)
leave(0)
print(report(), end="", flush=True)
