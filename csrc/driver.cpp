#include "driver.hpp"

#include <dlfcn.h>

namespace lazyload::cuda {
namespace {

struct Table {
#define LAZYLOAD_DECLARE(name, parameters) Result(*name) parameters;
  LAZYLOAD_DRIVER_FUNCTIONS(LAZYLOAD_DECLARE)
};

void check(const Table& table, Result result, const char* function) {
  if (result == kSuccess) return;
  const char* text = nullptr;
  table.cuGetErrorString(result, &text);
  throw Error(std::string("CUDA error ") + std::to_string(result) + " in " + function + ": " +
              (text ? text : "unknown error"));
}

Table load_table() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);  // never closed: torch shares it
  if (!library) throw Error(std::string("the NVIDIA driver was not found: ") + dlerror());
  Table table;
#define LAZYLOAD_LOOK_UP(name, parameters)                                    \
  table.name = reinterpret_cast<decltype(table.name)>(dlsym(library, #name)); \
  if (!table.name) throw Error("the NVIDIA driver lacks " #name ": CUDA 11.0 or later is needed");
  LAZYLOAD_DRIVER_FUNCTIONS(LAZYLOAD_LOOK_UP)
  // From CUDA 11.4 on, this one tells the MIG instances of a GPU apart.
  if (void* newer = dlsym(library, "cuDeviceGetUuid_v2")) {
    table.cuDeviceGetUuid = reinterpret_cast<decltype(table.cuDeviceGetUuid)>(newer);
  }
  check(table, table.cuInit(0), "cuInit");
  return table;
}

const Table& api() {
  static const Table table = load_table();
  return table;
}

#define LAZYLOAD_CALL(function, ...) check(api(), api().function(__VA_ARGS__), #function)

int device_at(int ordinal) {
  int device;
  LAZYLOAD_CALL(cuDeviceGet, &device, ordinal);
  return device;
}

int attribute(int device, int which) {
  int value;
  LAZYLOAD_CALL(cuDeviceGetAttribute, &value, which, device);
  return value;
}

}  // namespace

int driver_version() {
  int version;
  LAZYLOAD_CALL(cuDriverGetVersion, &version);
  return version;
}

int device_count() {
  int count;
  LAZYLOAD_CALL(cuDeviceGetCount, &count);
  return count;
}

std::string device_uuid(int ordinal) {
  Uuid uuid;
  LAZYLOAD_CALL(cuDeviceGetUuid, &uuid, device_at(ordinal));
  return {uuid.bytes, sizeof uuid.bytes};
}

Context::Context(int ordinal) : device_(device_at(ordinal)) {
  LAZYLOAD_CALL(cuDevicePrimaryCtxRetain, &handle_, device_);
}

Context::~Context() { api().cuDevicePrimaryCtxRelease_v2(device_); }

std::string Context::name() const {
  char name[256] = {};
  LAZYLOAD_CALL(cuDeviceGetName, name, sizeof name - 1, device_);
  return name;
}

bool Context::has_watchdog() const { return attribute(device_, kAttributeKernelTimeout) != 0; }

u64 Context::max_pitch() const { return static_cast<u64>(attribute(device_, kAttributeMaxPitch)); }

Current::Current(const Context& context) { LAZYLOAD_CALL(cuCtxPushCurrent_v2, context.handle()); }

Current::~Current() {
  ContextHandle popped;
  api().cuCtxPopCurrent_v2(&popped);
}

MemoryInfo memory_info() {
  MemoryInfo info;
  LAZYLOAD_CALL(cuMemGetInfo_v2, &info.free_bytes, &info.total_bytes);
  return info;
}

Stream::Stream(u64 handle, const Context& context)
    : handle_(reinterpret_cast<StreamHandle>(handle)), context_(context) {}

Stream::~Stream() {
  if (in_flight_) api().cuStreamSynchronize(handle_);
}

u64 Stream::copy_pitched(Memcpy2D copy, const Rows& rows) {
  const auto [narrow, wide] = std::minmax(rows.from_stride, rows.to_stride);
  if (rows.count == 1 || narrow < rows.run) return 0;
  if (!max_pitch_) max_pitch_ = context_.max_pitch();
  if (wide > max_pitch_) return 0;
  copy.srcPitch = rows.from_stride;
  copy.dstPitch = rows.to_stride;
  copy.WidthInBytes = rows.run;
  // The last row goes alone: a whole pitch after its start may lie outside the allocation.
  copy.Height = rows.count - 1;
  // These pitches are not from cuMemAllocPitch, so a refusal only means going row by row.
  const Result result = api().cuMemcpy2DAsync_v2(&copy, handle_);
  if (result == kInvalidValue) return 0;
  check(api(), result, "cuMemcpy2DAsync_v2");
  return copy.Height;
}

void Stream::upload(const u8* from, const Rows& rows) {
  in_flight_ = true;
  Memcpy2D copy = {};
  copy.srcMemoryType = kMemoryTypeHost;
  copy.srcHost = from;
  copy.dstMemoryType = kMemoryTypeDevice;
  copy.dstDevice = rows.to;
  for (u64 row = copy_pitched(copy, rows); row < rows.count; ++row) {
    LAZYLOAD_CALL(cuMemcpyHtoDAsync_v2, rows.to + row * rows.to_stride,
                  from + row * rows.from_stride, rows.run, handle_);
  }
}

void Stream::download(u8* to, const Rows& rows) {
  in_flight_ = true;
  Memcpy2D copy = {};
  copy.srcMemoryType = kMemoryTypeDevice;
  copy.srcDevice = rows.from;
  copy.dstMemoryType = kMemoryTypeHost;
  copy.dstHost = to;
  for (u64 row = copy_pitched(copy, rows); row < rows.count; ++row) {
    LAZYLOAD_CALL(cuMemcpyDtoHAsync_v2, to + row * rows.to_stride,
                  rows.from + row * rows.from_stride, rows.run, handle_);
  }
}

Event::Event() { LAZYLOAD_CALL(cuEventCreate, &handle_, kEventBlockingSync | kEventDisableTiming); }

Event::~Event() { api().cuEventDestroy_v2(handle_); }

void Event::record(const Stream& stream) {
  LAZYLOAD_CALL(cuEventRecord, handle_, stream.handle());
  recorded_ = true;
}

void Event::wait() {
  if (recorded_) LAZYLOAD_CALL(cuEventSynchronize, handle_);
  recorded_ = false;
}

DeviceBuffer::DeviceBuffer(u64 nbytes) { LAZYLOAD_CALL(cuMemAlloc_v2, &address_, nbytes); }

DeviceBuffer::~DeviceBuffer() { api().cuMemFree_v2(address_); }

PinnedRange::PinnedRange(int ordinal, void* data, u64 nbytes) : context_(ordinal), data_(data) {
  const Current current(context_);
  LAZYLOAD_CALL(cuMemHostRegister_v2, data, nbytes, kRegisterPortable);
}

PinnedRange::~PinnedRange() {
  try {
    const Current current(context_);
    api().cuMemHostUnregister(data_);
  } catch (const Error&) {
    // The driver has shut down, and has let go of the pages.
  }
}

}  // namespace lazyload::cuda
