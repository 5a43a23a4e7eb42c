// Scoped objects over libcuda, which is opened on first use. No other file knows CUDA's names.
#pragma once

#include "copy.hpp"
#include "driver_api.hpp"

namespace lazyload::cuda {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Scoped {
  Scoped() = default;
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
};

int driver_version();
int device_count();
// The same in every process, whatever CUDA_VISIBLE_DEVICES says.
std::string device_uuid(int ordinal);

// A reference to a device's primary context: the one that torch uses.
class Context : Scoped {
 public:
  explicit Context(int ordinal);
  ~Context();

  ContextHandle handle() const { return handle_; }
  std::string name() const;
  bool has_watchdog() const;
  u64 max_pitch() const;

 private:
  int device_;
  ContextHandle handle_;
};

// Makes a context current on this thread. Everything below needs one for all its life.
class Current : Scoped {
 public:
  explicit Current(const Context& context);
  ~Current();
};

struct MemoryInfo {
  size_t free_bytes;
  size_t total_bytes;
};
MemoryInfo memory_info();

// Borrows a stream, and waits for it on the way out if a copy may still be under way.
class Stream : Scoped {
 public:
  Stream(u64 handle, const Context& context);
  ~Stream();

  StreamHandle handle() const { return handle_; }
  void upload(const u8* from, const Rows& rows);
  void download(u8* to, const Rows& rows);
  void mark_drained() { in_flight_ = false; }

 private:
  // Queues what it can of `rows` as one copy, whose two ends are set. Gives the number of rows.
  u64 copy_pitched(Memcpy2D copy, const Rows& rows);

  StreamHandle handle_;
  const Context& context_;
  u64 max_pitch_ = 0;  // until it is needed
  bool in_flight_ = false;
};

class Event : Scoped {
 public:
  Event();
  ~Event();

  void record(const Stream& stream);
  void wait();

 private:
  EventHandle handle_;
  bool recorded_ = false;
};

class DeviceBuffer : Scoped {
 public:
  explicit DeviceBuffer(u64 nbytes);
  ~DeviceBuffer();

  u64 address() const { return address_; }

 private:
  DevicePointer address_;
};

// Host memory that all devices can reach without the CPU. It brings its own context.
class PinnedRange : Scoped {
 public:
  PinnedRange(int ordinal, void* data, u64 nbytes);
  ~PinnedRange();

 private:
  Context context_;
  void* data_;
};

}  // namespace lazyload::cuda
