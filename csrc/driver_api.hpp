// The part of CUDA's driver interface that is used here, declared so that no toolkit is needed.
// All of it is in a CUDA 11.0 driver. The tests compare it with cuda.h.
#pragma once

#include <cstddef>

namespace lazyload::cuda {

using Result = int;
using DevicePointer = unsigned long long;
using ContextHandle = struct OpaqueContext*;
using EventHandle = struct OpaqueEvent*;
using StreamHandle = struct OpaqueStream*;

constexpr Result kSuccess = 0;
constexpr Result kInvalidValue = 1;
constexpr unsigned kRegisterPortable = 1;
constexpr unsigned kEventBlockingSync = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kMemoryTypeHost = 1;
constexpr int kMemoryTypeDevice = 2;
constexpr int kAttributeMaxPitch = 11;
constexpr int kAttributeKernelTimeout = 17;

struct Uuid {
  char bytes[16];
};

struct Memcpy2D {
  size_t srcXInBytes, srcY;
  int srcMemoryType;
  const void* srcHost;
  DevicePointer srcDevice;
  void* srcArray;
  size_t srcPitch;
  size_t dstXInBytes, dstY;
  int dstMemoryType;
  void* dstHost;
  DevicePointer dstDevice;
  void* dstArray;
  size_t dstPitch;
  size_t WidthInBytes, Height;
};

// Where a `_v2` exists, the bare name is an older ABI.
#define LAZYLOAD_DRIVER_FUNCTIONS(X)                                          \
  X(cuInit, (unsigned))                                                       \
  X(cuGetErrorString, (Result, const char**))                                 \
  X(cuDriverGetVersion, (int*))                                               \
  X(cuDeviceGetCount, (int*))                                                 \
  X(cuDeviceGet, (int*, int))                                                 \
  X(cuDeviceGetName, (char*, int, int))                                       \
  X(cuDeviceGetUuid, (Uuid*, int))                                            \
  X(cuDeviceGetAttribute, (int*, int, int))                                   \
  X(cuDevicePrimaryCtxRetain, (ContextHandle*, int))                          \
  X(cuDevicePrimaryCtxRelease_v2, (int))                                      \
  X(cuCtxPushCurrent_v2, (ContextHandle))                                     \
  X(cuCtxPopCurrent_v2, (ContextHandle*))                                     \
  X(cuMemGetInfo_v2, (size_t*, size_t*))                                      \
  X(cuMemAlloc_v2, (DevicePointer*, size_t))                                  \
  X(cuMemFree_v2, (DevicePointer))                                            \
  X(cuMemHostRegister_v2, (void*, size_t, unsigned))                          \
  X(cuMemHostUnregister, (void*))                                             \
  X(cuMemcpyHtoDAsync_v2, (DevicePointer, const void*, size_t, StreamHandle)) \
  X(cuMemcpy2DAsync_v2, (const Memcpy2D*, StreamHandle))                      \
  X(cuMemcpyDtoHAsync_v2, (void*, DevicePointer, size_t, StreamHandle))       \
  X(cuStreamSynchronize, (StreamHandle))                                      \
  X(cuEventCreate, (EventHandle*, unsigned))                                  \
  X(cuEventRecord, (EventHandle, StreamHandle))                               \
  X(cuEventSynchronize, (EventHandle))                                        \
  X(cuEventDestroy_v2, (EventHandle))

}  // namespace lazyload::cuda
