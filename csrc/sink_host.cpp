#include <sys/mman.h>

#include "kernels/crc.hpp"
#include "kernels/strided.hpp"
#include "sink.hpp"

namespace lazyload {
namespace {

constexpr u64 kStageBytes = 16 * KiB;  // stays in the first-level cache

class HostChannel : public Channel {
 public:
  HostChannel(Ring& ring, bool transient) : Channel(ring, kStageBytes), transient_(transient) {}
  // For `stream_wide`. A fence after each call would add a sixth to its time.
  ~HostChannel() override { fence_streams(); }

  void put(const u8* from, const Rows& rows) override {
    u8* to = reinterpret_cast<u8*>(rows.to);
    if (rows.count == 1 && !transient_) return stream_copy(to, from, rows.run);
    move_rows(to, rows.to_stride, from, rows.from_stride, rows.run, rows.count);
  }

  u32 put_with_crc(u32 crc, const u8* from, const Rows& run) override {
    if (transient_) return Channel::put_with_crc(crc, from, run);
    return crc32_copy(crc, reinterpret_cast<u8*>(run.to), from, run.run);
  }

  // A widening cast is bound by memory alone, so it reads and writes at the same time.
  bool put_transformed(const Transform& transform, const u8* from, const Rows& run) override {
    const auto stream_wide = kernels().stream_wide;
    const bool widens = transform.from_bytes == 2 && transform.to_bytes == 4 && !transform.fixes;
    if (transient_ || !widens || !stream_wide || run.run < kStageBytes / 4) return false;
    stream_wide(reinterpret_cast<u8*>(run.to), transform.from, from, run.run / 2);
    return true;
  }

 private:
  bool transient_;
};

}  // namespace

void HostSink::prepare(Ring&, const std::vector<Span>& destinations) {
  if (transient_) return;
  for (const Span span : destinations) {
    // The first touch of small pages would cost several times as much as the copy.
    const Span huge{round_up(span.begin, kHugePage), round_down(span.end, kHugePage)};
    if (!huge.empty()) madvise(reinterpret_cast<void*>(huge.begin), huge.size(), MADV_HUGEPAGE);
  }
}

std::unique_ptr<Channel> HostSink::open_channel(Ring& ring, bool) {
  return std::make_unique<HostChannel>(ring, transient_);
}

u64 resident_bytes(Span span) {
  const u64 page = page_bytes();
  std::vector<unsigned char> flags(4096);
  u64 total = 0;
  for (u64 at = round_down(span.begin, page); at < span.end; at += flags.size() * page) {
    const u64 pages = std::min<u64>(flags.size(), round_up(span.end - at, page) / page);
    if (mincore(reinterpret_cast<void*>(at), pages * page, flags.data()) != 0) return span.size();
    for (u64 n = 0; n < pages; ++n) {
      if (flags[n] & 1) total += span.clip({at + n * page, at + (n + 1) * page}).size();
    }
  }
  return total;
}

}  // namespace lazyload
