#include "kernels/strided.hpp"

#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace lazyload {
namespace {

// A constant width turns the memcpy of an element into one move.
template <u64 kRun>
void move(u8* to, u64 to_stride, const u8* from, u64 from_stride, u64 run, u64 count) {
  for (u64 row = 0; row < count; ++row) {
    std::memcpy(to + row * to_stride, from + row * from_stride, kRun ? kRun : run);
  }
}

#if defined(__x86_64__)
// A square of 16 bytes a side. Interleaving its two halves, once for each bit of a row's number,
// swaps the numbers of rows and columns.
template <u64 kBytes>
void transpose_square(u8* to, u64 to_stride, const u8* from, u64 from_stride) {
  constexpr u64 kSide = 16 / kBytes;
  __m128i rows[kSide], next[kSide];
#pragma GCC unroll 8
  for (u64 n = 0; n < kSide; ++n) std::memcpy(&rows[n], from + n * from_stride, 16);
#pragma GCC unroll 3
  for (u64 bit = 1; bit < kSide; bit *= 2) {
#pragma GCC unroll 4
    for (u64 n = 0; n < kSide / 2; ++n) {
      const __m128i a = rows[n], b = rows[n + kSide / 2];
      next[2 * n] = kBytes == 2 ? _mm_unpacklo_epi16(a, b) : _mm_unpacklo_epi32(a, b);
      next[2 * n + 1] = kBytes == 2 ? _mm_unpackhi_epi16(a, b) : _mm_unpackhi_epi32(a, b);
    }
#pragma GCC unroll 8
    for (u64 n = 0; n < kSide; ++n) rows[n] = next[n];
  }
#pragma GCC unroll 8
  for (u64 n = 0; n < kSide; ++n) std::memcpy(to + n * to_stride, &rows[n], 16);
}
#endif

}  // namespace

void move_rows(u8* to, u64 to_stride, const u8* from, u64 from_stride, u64 run, u64 count) {
  const auto sized = run == 1   ? move<1>
                     : run == 2 ? move<2>
                     : run == 4 ? move<4>
                     : run == 8 ? move<8>
                                : move<0>;
  sized(to, to_stride, from, from_stride, run, count);
}

void transpose(u8* to, const u8* from, u64 element_bytes, u64 rows, u64 row_stride, u64 columns,
               u64 column_stride) {
  const u64 to_stride = rows * element_bytes;
  u64 whole_rows = 0, whole_columns = 0;
#if defined(__x86_64__)
  if (column_stride == element_bytes && (element_bytes == 2 || element_bytes == 4)) {
    const u64 side = 16 / element_bytes;
    const auto square = element_bytes == 2 ? transpose_square<2> : transpose_square<4>;
    whole_rows = round_down(rows, side);
    whole_columns = round_down(columns, side);
    for (u64 row = 0; row < whole_rows; row += side) {
      for (u64 column = 0; column < whole_columns; column += side) {
        square(to + column * to_stride + row * element_bytes, to_stride,
               from + row * row_stride + column * element_bytes, row_stride);
      }
    }
  }
#endif
  for (u64 row = 0; row < rows; ++row) {
    const u64 first = row < whole_rows ? whole_columns : 0;
    move_rows(to + first * to_stride + row * element_bytes, to_stride,
              from + row * row_stride + first * column_stride, column_stride, element_bytes,
              columns - first);
  }
}

}  // namespace lazyload
