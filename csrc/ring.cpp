#include "ring.hpp"

#include <sys/mman.h>
#include <unistd.h>

namespace lazyload {

namespace {

constexpr u64 kMinSlotBytes = Ring::kMinBytes / 2;
// Slots shrink below this only to give the first few workers theirs.
constexpr u64 kEfficientSlotBytes = 1 * MiB;
constexpr int kFewWorkers = 4;
constexpr u64 kMaxSlots = 256;

}  // namespace

Ring::Ring(int workers, u64 max_bytes, u64 max_slot_bytes)
    : slot_bytes_(max_slot_bytes), owner_pid_(getpid()) {
  require(workers >= 1 && workers <= kMaxWorkers, "the number of workers is out of range");
  require(max_bytes >= kMinBytes, "the buffer is too small");
  for (; slot_bytes_ > kMinSlotBytes; slot_bytes_ /= 2) {
    const int served = slot_bytes_ > kEfficientSlotBytes ? workers : std::min(workers, kFewWorkers);
    if (2 * served * slot_bytes_ <= max_bytes) break;
  }
  nbytes_ = std::min(max_bytes / slot_bytes_, kMaxSlots) * slot_bytes_;
  workers_ = std::min<size_t>(workers, slots() / 2);
  mapping_ = mmap(nullptr, nbytes_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                  -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<u8*>(round_up(reinterpret_cast<u64>(mapping_), kHugePage));
  madvise(data_, nbytes_, MADV_HUGEPAGE);  // direct reads into small pages are far slower
  madvise(data_, nbytes_, MADV_DONTFORK);  // copy-on-write would move pages under a transfer
  for (u64 at = 0; at < nbytes_; at += slot_bytes_) free_.insert(data_ + at);
}

Ring::~Ring() {
  unpin();
  if (!inherited()) munmap(mapping_, nbytes_ + kHugePage);
}

// Touching one slot may bring in all of its huge page.
u64 Ring::touched_with(const u8* slot) const {
  const u64 end = round_up(static_cast<u64>(slot - data_) + slot_bytes_, kHugePage);
  return std::max(touched_bytes_, std::min(end, nbytes_));
}

Ring::Lease Ring::lease() {
  std::unique_lock<std::mutex> lock(mutex_);
  returned_.wait(lock, [this] {
    return !free_.empty() &&
           touched_with(*free_.begin()) <= std::max(touched_bytes_, nbytes_ - window_bytes_);
  });
  touched_bytes_ = touched_with(*free_.begin());
  return {free_.extract(free_.begin()).value(), [this](u8* slot) {
            const std::lock_guard<std::mutex> relock(mutex_);
            free_.insert(slot);
            returned_.notify_all();
          }};
}

Ring::Lease Ring::lease_window(size_t max_slots) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const u64 max_bytes = std::min(max_slots, slots()) * slot_bytes_;
  if (touched_bytes_ + window_bytes_ + slot_bytes_ > max_bytes) return {};
  window_bytes_ += slot_bytes_;
  return {data_, [this](u8*) {
            const std::lock_guard<std::mutex> relock(mutex_);
            window_bytes_ -= slot_bytes_;
            returned_.notify_all();
          }};
}

void Ring::pin(int device, const u8* slot) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const u64 first_bytes = 2 * workers_ * slot_bytes_;
  const bool is_later = slot && slot >= data_ + first_bytes;
  if (!may_pin_ || pinned_[is_later] || !pin_failure_.empty()) return;
  const cuda::Context context(device);  // its failure is no failure to pin
  const Span part = is_later ? Span{first_bytes, nbytes_} : Span{0, first_bytes};
  try {
    pinned_[is_later] =
        std::make_unique<cuda::PinnedRange>(device, data_ + part.begin, part.size());
    touched_bytes_ = touched_with(data_ + part.end - slot_bytes_);
  } catch (const cuda::Error& error) {
    pin_failure_ = error.what();
  }
}

void Ring::unpin() {
  for (auto& range : pinned_) {
    if (inherited()) static_cast<void>(range.release());  // CUDA must not be called after a fork
    range.reset();
  }
}

bool Ring::inherited() const { return getpid() != owner_pid_; }

}  // namespace lazyload
