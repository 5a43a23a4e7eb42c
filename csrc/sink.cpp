#include "sink.hpp"

#include "kernels/crc.hpp"

namespace lazyload {
namespace {

struct NullChannel : Channel {
  using Channel::Channel;
  void put(const u8*, const Rows&) override {}
};

}  // namespace

u8* Channel::next_slot() {
  if (!slot_) slot_ = ring_.lease();
  return slot_.get();
}

u8* Channel::stage(u64 nbytes) {
  if (stage_.size() < nbytes) stage_.resize(nbytes);
  return stage_.data();
}

u32 Channel::put_with_crc(u32 crc, const u8* from, const Rows& run) {
  put(from, run);
  return crc32(crc, from, run.run);
}

std::unique_ptr<Channel> NullSink::open_channel(Ring& ring, bool) {
  return std::make_unique<NullChannel>(ring, ring.slot_bytes() / 4);
}

}  // namespace lazyload
