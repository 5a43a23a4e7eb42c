// zlib's CRC-32, at memory speed.
#pragma once

#include "span.hpp"

namespace lazyload {

u32 crc32(u32 crc, const u8* data, u64 nbytes);

// Copies the bytes and continues `crc` over them, in one pass where the processor allows.
u32 crc32_copy(u32 crc, u8* to, const u8* from, u64 nbytes);

// memcpy for a destination that will not be read soon: large copies bypass the cache.
void stream_copy(u8* to, const u8* from, u64 nbytes);
// Makes this thread's stores that bypassed the cache visible to others.
void fence_streams();

// What a piece's CRC adds (by xor) to the CRC of a record that goes on for `nbytes_after`.
u32 crc32_shift(u32 crc, u64 nbytes_after);

// The xor of what `count` runs add to a record that ends with the last, and in which they start
// `record_stride` bytes apart.
u32 crc32_rows(const u8* from, u64 from_stride, u64 run, u64 count, u64 record_stride);

// Every implementation that this processor can run, best first. `to` may be null.
using CrcKernel = u32 (*)(u32 crc, u8* to, const u8* from, u64 nbytes);
const std::vector<CrcKernel>& crc_kernels();

}  // namespace lazyload
