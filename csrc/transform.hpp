// What happens to each element on its way: its byte order, its sign, and then its type.
#pragma once

#include "kernels/kernels.hpp"

namespace lazyload {

// The values of a tensor can't be given as asked. `tag` is the caller's name for that tensor.
struct ValueFault {
  enum Kind { kOverflow, kScaleOverflow, kNotFinite };
  Kind kind;
  u32 tag;
};

// The default moves bytes as they are.
struct Transform {
  static constexpr u8 kSwap = 1, kConjugate = 2, kNegate = 4;
  static constexpr u64 kMaxElementBytes = 16;

  Type from = Type::kInteger;
  Type to = Type::kInteger;
  u8 fixes = 0;
  u8 from_bytes = 1;
  u8 to_bytes = 1;
  u32 tag = 0;

  // From bit 8 up: 4 bits each of from, to and fixes, 12 of from_bytes, and then the tag.
  static Transform decode(u64 field);

  bool is_plain() const { return from == to && fixes == 0; }
  // The destination's bytes for so many of the source's.
  u64 scaled(u64 nbytes) const { return is_plain() ? nbytes : nbytes / from_bytes * to_bytes; }
  void apply(u8* to_data, const u8* from_data, u64 count) const;
};

}  // namespace lazyload
