// Cuts a run's work into chunks of the source, in file order.
#pragma once

#include "address_space.hpp"
#include "copy.hpp"
#include "crc_accumulator.hpp"

namespace lazyload {

// The longest gaps that cost less to read than to skip.
struct Gaps {
  u64 between_copies;
  u64 between_rows;
};
constexpr Gaps kDiskGaps{4 * KiB, 4 * KiB};
constexpr Gaps kNetworkGaps{32 * KiB, 1 * MiB};

// Addresses in one segment, which cross no multiple of the slot size in their file.
struct Chunk {
  Span span;
  const Segment* segment;
  bool is_in_place;  // host memory that needs no slot and no reads, and so may have any size
};

// What is to be done with one chunk.
struct Task {
  std::vector<const Copy*> copies;
  std::vector<CrcPiece> pieces;
  std::vector<Span> reads;
  // Under half of it is wanted. The rest is for another rank or block, which the cache can serve.
  bool is_sparse;
};

class Schedule {
 public:
  // Reserves for checksums the bytes that the copies read anyway, and all of `to_checksum`.
  Schedule(std::vector<Copy> copies, std::vector<Span> to_checksum, const AddressSpace& sources,
           CrcAccumulator& crcs, u64 slot_bytes, Gaps gaps, bool needs_slots = false);

  const std::vector<Copy>& copies() const { return copies_; }
  const std::vector<Chunk>& chunks() const { return chunks_; }
  void describe(const Chunk& chunk, Task& task) const;

 private:
  size_t first_copy_past(u64 address) const;
  u64 bytes_in_place(u64 address, u64 slot_bytes) const;

  Gaps gaps_;
  std::vector<Copy> copies_;  // by first source byte
  std::vector<u64> reach_;    // the furthest source end among copies_[0..n]
  std::vector<CrcPiece> pieces_;
  std::vector<Chunk> chunks_;
};

}  // namespace lazyload
