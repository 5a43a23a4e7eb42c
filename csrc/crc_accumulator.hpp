// Adds up the CRCs of records whose pieces arrive in any order, over any number of runs.
#pragma once

#include <map>
#include <mutex>

#include "span.hpp"

namespace lazyload {

// Bytes of one record, reserved for one worker to checksum.
struct CrcPiece {
  Span span;
  size_t record;
};

struct Checksum {
  size_t record;
  u32 crc;
};

class CrcAccumulator {
 public:
  // The records may come in any order, but must not overlap.
  explicit CrcAccumulator(std::vector<Span> records);

  // Appends the parts of `span` that lie in a record and were not reserved before.
  void reserve(Span span, std::vector<CrcPiece>& pieces);
  void add(CrcPiece piece, u32 crc);
  // The records that were completed since the last call. Empty records never are.
  std::vector<Checksum> take_completed();

 private:
  struct RecordCrc {
    u64 end;
    u64 missing_bytes;
    u32 crc;
  };

  std::mutex mutex_;
  std::vector<RecordCrc> records_;
  std::map<u64, CrcPiece> unreserved_;  // by the span's end
  std::vector<Checksum> completed_;
};

}  // namespace lazyload
