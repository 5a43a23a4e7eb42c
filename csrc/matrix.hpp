// A weight to quantize. Its rows are needed whole, so the work is cut by rows, and not by files.
#pragma once

#include <functional>
#include <memory>

#include "sink.hpp"

namespace lazyload {

// A rectangle of a matrix, and where it is stored.
struct Panel {
  u64 from;
  Span rows;
  Span columns;
  u64 row_stride;
  u64 column_stride;
  Transform transform;  // to the matrix's type
};

struct Matrix {
  u64 rows;
  u64 columns;
  Type type;
  Code code;
  u64 group_rows;  // the values that share a scale
  u64 group_columns;
  u64 values_to;  // 0: not wanted
  u64 scales_to;
  u32 tag;
  std::vector<Panel> panels;

  u64 row_bytes() const { return columns * float_bytes(type); }
  u64 code_bytes(u64 some_rows) const { return some_rows * (columns * code_bits(code) / 8); }
  // The copies that put a rectangle at `to`, contiguous.
  std::vector<Copy> copies(Span some_rows, Span some_columns, u8* to, u64 source_bytes) const;
};

struct Band {
  const Matrix* matrix;
  Span rows;
};

// Where a band is gathered. It is mapped, since malloc would keep so large a block for each thread.
struct Unmap {
  u64 nbytes;
  void operator()(u8* data) const;
};
using BandMemory = std::unique_ptr<u8, Unmap>;
BandMemory map_band(u64 nbytes);

// Each descriptor is the 64-bit fields
//   rows, columns, type, code, group_rows, group_columns, values_to, scales_to, tag, n,
//   n x (from, first_row, rows, first_column, columns, row_stride, column_stride, transform)
std::vector<Matrix> decode_matrices(const std::vector<u64>& descriptors);

// Bands of whole groups that fit `scratch_bytes`, or single rows of groups that don't.
std::vector<Band> cut_into_bands(const std::vector<Matrix>& matrices, u64 scratch_bytes);

// `gather(rows, columns)` gives those values, which take `scratch_bytes` at most.
using Gather = std::function<const u8*(Span rows, Span columns)>;
void quantize_band(const Band& band, u64 scratch_bytes, const Gather& gather, Channel& channel);

// For a matrix that lies whole at `from`, with its results in host memory. It needs no panels.
void quantize_in_memory(const Matrix& matrix, const u8* from, Ring& ring);

}  // namespace lazyload
