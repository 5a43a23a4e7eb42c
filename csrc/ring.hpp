// The fixed buffers that every byte passes through, unless it can go straight to host memory.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "driver.hpp"

namespace lazyload {

class Ring {
 public:
  static constexpr int kMaxWorkers = 64;
  static constexpr u64 kMinBytes = 32 * KiB;

  // Gives a slot back when it dies.
  using Lease = std::unique_ptr<u8, std::function<void(u8*)>>;

  // Takes `max_bytes` at most, mapped windows included, and touches only the slots that are used
  // at once. It has fewer `workers` than asked for if they would get too little each.
  Ring(int workers, u64 max_bytes, u64 max_slot_bytes);
  ~Ring();
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;

  // How many workers start. Each can have two slots.
  size_t workers() const { return workers_; }
  size_t slots() const { return nbytes_ / slot_bytes_; }
  u64 slot_bytes() const { return slot_bytes_; }
  // The first free slot, once there is one.
  Lease lease();
  // The right to map a slot's worth of a file, in place of a slot that has never been touched.
  // Null if windows and touched slots would then be more than `max_slots`.
  Lease lease_window(size_t max_slots);

  // Pins for all GPUs the slots that workers start with or, for a later `slot`, all the rest.
  // Copies from a ring that can't be pinned are only slower.
  void pin(int device, const u8* slot = nullptr);
  // Until the next call, `pin` does nothing if this is false.
  void allow_pinning(bool is_allowed) { may_pin_ = is_allowed; }
  // The driver may wait here for all the GPU's work, on any stream.
  void unpin();
  const std::string& pin_failure() const { return pin_failure_; }
  // A forked child inherits this object but not its memory.
  bool inherited() const;

 private:
  u64 touched_with(const u8* slot) const;

  size_t workers_;
  u64 slot_bytes_;
  u64 nbytes_;
  int owner_pid_;
  void* mapping_;
  u8* data_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::set<u8*> free_;
  u64 touched_bytes_ = 0, window_bytes_ = 0;
  bool may_pin_ = true;
  std::unique_ptr<cuda::PinnedRange> pinned_[2];
  std::string pin_failure_;
};

}  // namespace lazyload
