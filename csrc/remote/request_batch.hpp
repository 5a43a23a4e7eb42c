// A batch is neighbouring chunks or bands of remote files. One worker takes it, in few requests.
#pragma once

#include "matrix.hpp"
#include "schedule.hpp"

namespace lazyload {

// The indexes of each batch. They shrink toward the end, so that `depth` workers end together.
std::vector<Span> cut_into_batches(const std::vector<Chunk>& chunks, size_t depth);
std::vector<Span> cut_into_batches(const std::vector<Band>& bands, size_t depth);

// How many of a matrix's panels one row runs through. Each takes a request of its own.
size_t panels_per_row(const Matrix& matrix);
// Whether its rows are stored as columns, so that each band runs through all of its bytes.
bool is_transposed(const Matrix& matrix);

// A worker's open requests.
class Fetcher {
 public:
  explicit Fetcher(CallingThread& calling_thread) : calling_thread_(calling_thread) {}

  // These addresses are about to be read, each span from front to back.
  void expect(std::vector<Span> spans);
  // `part` is in bytes of the segment's file.
  void read(const Segment& segment, Span part, u8* to);

 private:
  CallingThread& calling_thread_;
  std::vector<Span> expected_;
  std::list<Download> downloads_;
};

}  // namespace lazyload
