#include "crc_accumulator.hpp"

#include <utility>

#include "kernels/crc.hpp"

namespace lazyload {

CrcAccumulator::CrcAccumulator(std::vector<Span> records) {
  for (const Span span : records) {
    require(span.begin <= span.end && span.end < kMaxAddress, "a record is out of range");
    if (!span.empty()) {
      const auto next = unreserved_.upper_bound(span.begin);
      if (next != unreserved_.end() && next->second.span.begin < span.end) {
        throw FileError("Two records of the checkpoint overlap, so its index is damaged.");
      }
      unreserved_.emplace_hint(next, span.end, CrcPiece{span, records_.size()});
    }
    records_.push_back({span.end, span.size(), 0});
  }
}

void CrcAccumulator::reserve(Span span, std::vector<CrcPiece>& pieces) {
  if (span.empty()) return;
  const std::lock_guard<std::mutex> lock(mutex_);
  auto next = unreserved_.upper_bound(span.begin);
  while (next != unreserved_.end() && next->second.span.begin < span.end) {
    const CrcPiece open = next->second;
    const Span taken = open.span.clip(span);
    pieces.push_back({taken, open.record});
    if (open.span.begin < taken.begin) {
      unreserved_.emplace_hint(next, taken.begin,
                               CrcPiece{{open.span.begin, taken.begin}, open.record});
    }
    if (taken.end < open.span.end) {
      next->second.span.begin = taken.end;
      break;
    }
    next = unreserved_.erase(next);
  }
}

void CrcAccumulator::add(CrcPiece piece, u32 crc) {
  RecordCrc& record = records_[piece.record];
  const u32 share = crc32_shift(crc, record.end - piece.span.end);
  const std::lock_guard<std::mutex> lock(mutex_);
  record.crc ^= share;
  record.missing_bytes -= piece.span.size();
  if (record.missing_bytes == 0) completed_.push_back({piece.record, record.crc});
}

std::vector<Checksum> CrcAccumulator::take_completed() {
  const std::lock_guard<std::mutex> lock(mutex_);
  return std::exchange(completed_, {});
}

}  // namespace lazyload
