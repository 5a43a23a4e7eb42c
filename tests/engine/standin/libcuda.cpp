// A strict stand-in for libcuda.so.1. Device memory is host memory, and each stream is a thread
// that carries out copies late. Misuse is recorded, and read back with standin_report().
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "driver_api.hpp"

using namespace lazyload::cuda;

namespace {

constexpr int kDevices = 2;
constexpr Result kInvalidContext = 201, kInjected = 999;
constexpr int kMaxPitch = 1 << 20;  // far below a real GPU's, so that tests can pass it

struct Queue {
  int device;
  std::deque<std::function<void()>> work;
  uint64_t queued = 0, done = 0;
  std::map<uint64_t, std::function<void()>> arrivals{};  // of downloads, by their position
};
struct Marker {
  int device;
  Queue* queue = nullptr;
  uint64_t position = 0;
};
struct Pin {
  size_t nbytes;
  int device;
  bool portable;
  int copies = 0;
};

// Never destroyed, because the streams' threads outlive main().
struct State {
  std::mutex mutex;
  std::condition_variable changed;
  std::string faults, reported;
  int references[kDevices] = {}, pushed = 0, allocations = 0;
  Queue* default_queues[kDevices] = {};
  std::set<Queue*> queues;
  std::set<Marker*> markers;
  std::map<const char*, Pin> pins;
  std::map<std::string, int> calls, failures;
  bool refuses_pitched = false;
  bool holds = false;
}& state = *new State;

thread_local std::vector<int> contexts;
using Lock = std::unique_lock<std::mutex>;

Result fault(const std::string& what, Result result = kInvalidValue) {
  if (state.faults.find(what) == std::string::npos) state.faults += what + "\n";
  return result;
}

Queue* start_queue(int device) {
  Queue* queue = new Queue{device, {}};
  state.queues.insert(queue);
  std::thread([queue] {
    for (Lock lock(state.mutex);; state.changed.notify_all()) {
      state.changed.wait(lock, [queue] { return !queue->work.empty(); });
      const auto task = std::move(queue->work.front());
      queue->work.pop_front();
      lock.unlock();
      task();
      lock.lock();
      ++queue->done;
    }
  }).detach();
  return queue;
}

void enqueue(Queue* queue, std::function<void()> task) {
  queue->work.push_back(std::move(task));
  ++queue->queued;
  state.changed.notify_all();
}

// The stream's queue, or null if it is not of the current context.
Queue* queue_of(StreamHandle stream) {
  Queue*& fallback = state.default_queues[contexts.back()];
  if (!stream) return fallback ? fallback : fallback = start_queue(contexts.back());
  Queue* queue = reinterpret_cast<Queue*>(stream);
  if (state.queues.count(queue) && queue->device == contexts.back()) return queue;
  fault("wrong context: the stream is another device's");
  return nullptr;
}

struct Transfer {
  char* to;
  size_t to_pitch;
  const char* from;
  size_t from_pitch, width, height;

  std::string source() const { return gather(from, from_pitch); }
  std::string destination() const { return gather(to, to_pitch); }
  void write(const std::string& bytes) const {
    for (size_t row = 0; row < height; ++row) bytes.copy(to + row * to_pitch, width, row * width);
  }
  // Slower than any read, so that a worker which does not wait overtakes its own copies.
  void take_time() const {
    std::this_thread::sleep_for(std::chrono::microseconds(20 + width * height / 1024));
  }
  std::string gather(const char* first, size_t pitch) const {
    std::string bytes;
    for (size_t row = 0; row < height; ++row) bytes.append(first + row * pitch, width);
    return bytes;
  }
};

// The last pin that has any of these bytes, or the end of the pins.
auto pin_among(const char* first, const char* end) {
  auto pin = state.pins.lower_bound(end);
  const bool is_found =
      pin != state.pins.begin() && (--pin, pin->first + pin->second.nbytes > first);
  return is_found ? pin : state.pins.end();
}

// Counts a copy against the pin that holds its rows on the host. Null if there is none.
Pin* use_pin(const char* first, size_t pitch, const Transfer& rows, const Queue& queue,
             const std::string& side) {
  const char* end = first + (rows.height - 1) * pitch + rows.width;
  const auto pin = pin_among(first, end);
  if (pin == state.pins.end()) {
    return fault("unpinned " + side), nullptr;  // the real driver copes, slowly
  }
  if (first < pin->first || end > pin->first + pin->second.nbytes) {
    return fault("a " + side + " crosses the edge of pinned memory"),
           nullptr;  // it may refuse this
  }
  if (!pin->second.portable && pin->second.device != queue.device) {
    return fault("unpinned " + side + ": it is pinned for another device only"), nullptr;
  }
  return ++pin->second.copies, &pin->second;
}

Result upload(Transfer rows, StreamHandle stream) {
  Queue* queue = queue_of(stream);
  if (!queue) return kInvalidContext;
  Pin* pin = use_pin(rows.from, rows.from_pitch, rows, *queue, "source");
  enqueue(queue, [rows, pin, promised = rows.source()] {
    rows.take_time();
    const std::string found = rows.source();
    rows.write(found);
    const Lock lock(state.mutex);
    if (found != promised) fault("slot reused too early");
    if (pin) --pin->copies;
  });
  return kSuccess;
}

// The host's bytes are spoilt at once, and get their values only when the copy is waited for.
Result download(Transfer rows, StreamHandle stream) {
  Queue* queue = queue_of(stream);
  if (!queue) return kInvalidContext;
  Pin* pin = use_pin(rows.to, rows.to_pitch, rows, *queue, "destination");
  const auto spoilt = [rows] { return std::string(rows.width * rows.height, '\xA5'); };
  const auto values = std::make_shared<std::string>();
  rows.write(spoilt());
  enqueue(queue, [rows, values] {
    rows.take_time();
    *values = rows.source();
  });
  queue->arrivals.emplace(queue->queued, [=] {
    if (rows.destination() != spoilt()) fault("slot reused too early");
    rows.write(*values);
    if (pin) --pin->copies;
  });
  return kSuccess;
}

void await(Lock& lock, Queue* queue, uint64_t position) {
  state.changed.wait(lock, [=] { return queue->done >= position; });
  auto& arrivals = queue->arrivals;
  while (!arrivals.empty() && arrivals.begin()->first <= position) {
    arrivals.extract(arrivals.begin()).mapped()();
  }
}

}  // namespace

#define ENTER()           \
  Lock lock(state.mutex); \
  ++state.calls["any"];   \
  if (++state.calls[__func__] == state.failures[__func__]) return kInjected
#define ENTER_CONTEXT() \
  ENTER();              \
  if (contexts.empty()) return fault("wrong context: none is current", kInvalidContext)

extern "C" {

#define DECLARE(name, parameters) Result name parameters;
LAZYLOAD_DRIVER_FUNCTIONS(DECLARE)

Result cuInit(unsigned) { return kSuccess; }
Result cuGetErrorString(Result result, const char** text) {
  *text = result == kInjected ? "injected failure" : "misuse";
  return kSuccess;
}
Result cuDriverGetVersion(int* version) { return *version = 11030, kSuccess; }
Result cuDeviceGetCount(int* count) { return *count = kDevices, kSuccess; }
Result cuDeviceGet(int* device, int ordinal) {
  ENTER();
  return *device = ordinal, ordinal >= 0 && ordinal < kDevices ? kSuccess : kInvalidValue;
}
Result cuDeviceGetName(char* name, int length, int) {
  return std::strncpy(name, "Stand-in", length), kSuccess;
}
Result cuDeviceGetUuid(Uuid* uuid, int device) {
  return std::memset(uuid, device + 1, sizeof *uuid), kSuccess;
}
Result cuDeviceGetAttribute(int* value, int attribute, int device) {
  ENTER();
  *value = attribute == kAttributeMaxPitch ? kMaxPitch : device == 0;  // a display on device 0
  return kSuccess;
}

Result cuDevicePrimaryCtxRetain(ContextHandle* context, int device) {
  ENTER();
  ++state.references[device];
  ++state.calls["retain " + std::to_string(device)];
  *context = reinterpret_cast<ContextHandle>(&state.references[device]);
  return kSuccess;
}
Result cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER();
  if (--state.references[device] < 0) return fault("a context was released twice");
  if (state.references[device] > 0) return kSuccess;
  // Where torch has not started that GPU, the last release takes all that was made in the context.
  for (const Marker* marker : state.markers) {
    if (marker->device == device) fault("a context was destroyed with an event");
  }
  for (const auto& [first, pin] : state.pins) {
    if (pin.device == device) fault("a context was destroyed with pinned memory");
  }
  return kSuccess;
}
Result cuCtxPushCurrent_v2(ContextHandle context) {
  ENTER();
  const int* references = reinterpret_cast<int*>(context);
  if (*references == 0) return fault("wrong context: it was released", kInvalidContext);
  contexts.push_back(static_cast<int>(references - state.references));
  return ++state.pushed, kSuccess;
}
Result cuCtxPopCurrent_v2(ContextHandle*) {
  ENTER_CONTEXT();
  contexts.pop_back();
  return --state.pushed, kSuccess;
}

Result cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes) {
  ENTER_CONTEXT();
  return *free_bytes = size_t{31} << 30, *total_bytes = size_t{32} << 30, kSuccess;
}
Result cuMemAlloc_v2(DevicePointer* pointer, size_t nbytes) {
  ENTER_CONTEXT();
  *pointer = reinterpret_cast<DevicePointer>(new char[nbytes]());
  return ++state.allocations, kSuccess;
}
Result cuMemFree_v2(DevicePointer pointer) {
  ENTER_CONTEXT();
  delete[] reinterpret_cast<char*>(pointer);
  return --state.allocations, kSuccess;
}
Result cuMemHostRegister_v2(void* data, size_t nbytes, unsigned flags) {
  ENTER_CONTEXT();
  const char* first = static_cast<char*>(data);
  if (pin_among(first, first + nbytes) != state.pins.end()) return fault("pinned twice");
  state.pins.emplace(first, Pin{nbytes, contexts.back(), (flags & kRegisterPortable) != 0});
  return kSuccess;
}
Result cuMemHostUnregister(void* data) {
  ENTER_CONTEXT();
  const auto pin = state.pins.find(static_cast<char*>(data));
  if (pin == state.pins.end()) return fault("unpinned twice");
  if (pin->second.copies > 0) return fault("unpinned while a copy uses it");
  // Like other calls that change the GPU's mappings, this may wait for every stream.
  state.changed.wait(lock, [] {
    for (const Queue* queue : state.queues) {
      if (queue->done < queue->queued) return false;
    }
    return true;
  });
  return state.pins.erase(pin), kSuccess;
}

Result cuMemcpyHtoDAsync_v2(DevicePointer to, const void* from, size_t nbytes,
                            StreamHandle stream) {
  ENTER_CONTEXT();
  return upload({reinterpret_cast<char*>(to), 0, static_cast<const char*>(from), 0, nbytes, 1},
                stream);
}
Result cuMemcpyDtoHAsync_v2(void* to, DevicePointer from, size_t nbytes, StreamHandle stream) {
  ENTER_CONTEXT();
  return download({static_cast<char*>(to), 0, reinterpret_cast<char*>(from), 0, nbytes, 1}, stream);
}
Result cuMemcpy2DAsync_v2(const Memcpy2D* copy, StreamHandle stream) {
  ENTER_CONTEXT();
  if (state.refuses_pitched) return kInvalidValue;
  const auto [host, device] = std::minmax(copy->srcMemoryType, copy->dstMemoryType);
  if (host != kMemoryTypeHost || device != kMemoryTypeDevice || copy->srcXInBytes || copy->srcY ||
      copy->dstXInBytes || copy->dstY || !copy->Height ||
      std::min(copy->srcPitch, copy->dstPitch) < copy->WidthInBytes ||
      std::max(copy->srcPitch, copy->dstPitch) > kMaxPitch) {
    return fault("invalid pitched copy");
  }
  const bool is_upload = copy->srcMemoryType == kMemoryTypeHost;
  void* to = is_upload ? reinterpret_cast<void*>(copy->dstDevice) : copy->dstHost;
  const void* from = is_upload ? copy->srcHost : reinterpret_cast<void*>(copy->srcDevice);
  const Transfer rows{static_cast<char*>(to), copy->dstPitch,     static_cast<const char*>(from),
                      copy->srcPitch,         copy->WidthInBytes, copy->Height};
  return is_upload ? upload(rows, stream) : download(rows, stream);
}
Result cuStreamSynchronize(StreamHandle stream) {
  ENTER_CONTEXT();
  Queue* queue = queue_of(stream);
  if (!queue) return kInvalidContext;
  return await(lock, queue, queue->queued), kSuccess;
}

Result cuEventCreate(EventHandle* event, unsigned flags) {
  ENTER_CONTEXT();
  if (!(flags & kEventBlockingSync)) fault("an event spins instead of blocking");
  *event = reinterpret_cast<EventHandle>(*state.markers.insert(new Marker{contexts.back()}).first);
  return kSuccess;
}
Result cuEventRecord(EventHandle event, StreamHandle stream) {
  ENTER_CONTEXT();
  Marker* marker = reinterpret_cast<Marker*>(event);
  Queue* queue = queue_of(stream);
  if (!queue || !state.markers.count(marker) || marker->device != queue->device) {
    return fault("wrong context: the event is another device's", kInvalidContext);
  }
  return marker->queue = queue, marker->position = queue->queued, kSuccess;
}
Result cuEventSynchronize(EventHandle event) {
  ENTER_CONTEXT();
  const Marker marker = *reinterpret_cast<Marker*>(event);
  if (marker.queue) await(lock, marker.queue, marker.position);
  return kSuccess;
}
Result cuEventDestroy_v2(EventHandle event) {
  ENTER_CONTEXT();
  Marker* marker = reinterpret_cast<Marker*>(event);
  if (!state.markers.erase(marker)) return fault("an event was destroyed twice");
  return delete marker, kSuccess;
}

void* standin_create_stream(int device) {
  const Lock lock(state.mutex);
  return start_queue(device);
}

// Work that a framework queued earlier, and that still writes to the memory.
void standin_queue_fill(void* stream, char* to, size_t nbytes, int milliseconds) {
  const Lock lock(state.mutex);
  enqueue(static_cast<Queue*>(stream), [=] {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    std::memset(to, 0x55, nbytes);
  });
}

// Work that ends only once another thread calls standin_release. Waiting in vain is a fault.
void standin_queue_hold(void* stream) {
  const Lock lock(state.mutex);
  state.holds = true;
  enqueue(static_cast<Queue*>(stream), [] {
    Lock held(state.mutex);
    if (!state.changed.wait_for(held, std::chrono::seconds(20), [] { return !state.holds; })) {
      fault("deadlock");
    }
  });
}

void standin_release() {
  const Lock lock(state.mutex);
  state.holds = false;
  state.changed.notify_all();
}

// Makes the nth call of a function, from now, fail.
void standin_fail(const char* function, int nth) {
  const Lock lock(state.mutex);
  state.failures[function] = state.calls[function] + nth;
}

void standin_refuse_pitched(bool refuses) {
  const Lock lock(state.mutex);
  state.refuses_pitched = refuses;
}

int standin_calls(const char* function) {
  const Lock lock(state.mutex);
  return state.calls[function];
}

// The faults since the last report, and what is still held or in flight.
const char* standin_report() {
  const Lock lock(state.mutex);
  if (!state.markers.empty()) fault("leak: an event");
  if (!state.pins.empty()) fault("leak: pinned memory");
  if (state.allocations) fault("leak: device memory");
  if (state.pushed) fault("leak: a pushed context");
  if (state.references[0] || state.references[1]) fault("leak: a retained context");
  for (const Queue* queue : state.queues) {
    if (queue->done < queue->queued || !queue->arrivals.empty())
      fault("copies are still in flight");
  }
  state.reported = state.faults;
  state.faults.clear();
  return state.reported.c_str();
}

}  // extern "C"
