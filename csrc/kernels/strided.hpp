// Strided moves of bytes in host memory.
#pragma once

#include "span.hpp"

namespace lazyload {

// `count` runs of `run` bytes each.
void move_rows(u8* to, u64 to_stride, const u8* from, u64 from_stride, u64 run, u64 count);

// Writes the columns of a matrix as contiguous rows. Its elements have 1, 2, 4, 8 or 16 bytes.
void transpose(u8* to, const u8* from, u64 element_bytes, u64 rows, u64 row_stride, u64 columns,
               u64 column_stride);

}  // namespace lazyload
