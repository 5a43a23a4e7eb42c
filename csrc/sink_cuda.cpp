#include "sink.hpp"

namespace lazyload {
namespace {

constexpr u64 kMinPitchedRunBytes = 256;

// It waits until the GPU has read its slot, while other workers fill theirs. What is staged takes a
// second slot, whose halves take turns.
class CudaChannel : public Channel {
 public:
  CudaChannel(Ring& ring, int device, const cuda::Context& context, u64 stream, bool stages)
      : Channel(ring, ring.slot_bytes() / 2),
        slot_(ring.lease()),
        stage_(stages ? ring.lease() : nullptr),
        current_(context),
        half_free_(stages ? 2 : 0),
        stream_(stream, context) {
    ring.pin(device, slot_.get());
    if (stages) ring.pin(device, stage_.get());
  }

  u8* next_slot() override {
    slot_free_.wait();  // the GPU may still be reading this slot
    return slot_.get();
  }

  u8* stage(u64 nbytes) override {
    require(stage_ != nullptr, "a copy stages against its word");
    if (staged_bytes_ + nbytes > stage_bytes()) {
      half_free_[half_].record(stream_);
      half_ = 1 - half_;
      half_free_[half_].wait();
      staged_bytes_ = 0;
    }
    staged_bytes_ += nbytes;
    return stage_.get() + half_ * stage_bytes() + staged_bytes_ - nbytes;
  }

  bool gathers(u64 run) const override { return run < kMinPitchedRunBytes; }

  void put(const u8* from, const Rows& rows) override { stream_.upload(from, rows); }

  void end_chunk() override { slot_free_.record(stream_); }

  // The last chunk's event comes after every copy.
  void drain() override {
    slot_free_.wait();
    stream_.mark_drained();
  }

 private:
  // Members die in reverse: the stream drains, the events go, the context is popped, and only then
  // are the slots given back.
  Ring::Lease slot_, stage_;
  cuda::Current current_;
  cuda::Event slot_free_;
  std::vector<cuda::Event> half_free_;
  cuda::Stream stream_;
  int half_ = 0;
  u64 staged_bytes_ = 0;
};

}  // namespace

bool CudaSink::stages(const Copy& copy) const {
  return !copy.transform.is_plain() || (!copy.axes.empty() && copy.run < kMinPitchedRunBytes);
}

std::unique_ptr<Channel> CudaSink::open_channel(Ring& ring, bool stages) {
  return std::make_unique<CudaChannel>(ring, device_, context_, stream_, stages);
}

}  // namespace lazyload
