#include "sink.hpp"

namespace lazyload {
namespace {

constexpr u64 kMinPitchedRunBytes = 256;

// It fills one of its two slots while the GPU reads the other. Once something is staged, one slot
// is kept for that, and its halves take turns in the same way.
class CudaChannel : public Channel {
 public:
  CudaChannel(Ring& ring, int device, const cuda::Context& context, u64 stream)
      : Channel(ring, ring.slot_bytes() / 2),
        slots_{ring.lease(), ring.lease()},
        current_(context),
        stream_(stream, context.max_pitch()) {
    for (const Ring::Lease& slot : slots_) ring.pin(device, slot.get());
  }

  u8* next_slot() override {
    if (!stage_) turn_ = 1 - turn_;
    slot_free_[turn_].wait();  // the GPU may still be reading this slot
    return slots_[turn_].get();
  }

  u8* stage(u64 nbytes) override {
    if (!stage_) {
      slot_free_[1 - turn_].wait();
      stage_ = slots_[1 - turn_].get();
    }
    if (staged_bytes_ + nbytes > stage_bytes()) {
      half_free_[half_].record(stream_);
      half_ = 1 - half_;
      half_free_[half_].wait();
      staged_bytes_ = 0;
    }
    staged_bytes_ += nbytes;
    return stage_ + half_ * stage_bytes() + staged_bytes_ - nbytes;
  }

  bool gathers(u64 run) const override { return run < kMinPitchedRunBytes; }

  void put(const u8* from, const Rows& rows) override { stream_.upload(from, rows); }

  void end_chunk() override { slot_free_[turn_].record(stream_); }

  // The last chunk's event comes after every copy.
  void drain() override {
    for (cuda::Event& event : slot_free_) event.wait();
    stream_.mark_drained();
  }

 private:
  // Members die in reverse: the stream drains, the events go, the context is popped, and only then
  // are the slots given back.
  Ring::Lease slots_[2];
  cuda::Current current_;
  cuda::Event slot_free_[2], half_free_[2];
  cuda::Stream stream_;
  int turn_ = 0, half_ = 0;
  u8* stage_ = nullptr;
  u64 staged_bytes_ = 0;
};

}  // namespace

std::unique_ptr<Channel> CudaSink::open_channel(Ring& ring) {
  return std::make_unique<CudaChannel>(ring, device_, context_, stream_);
}

}  // namespace lazyload
