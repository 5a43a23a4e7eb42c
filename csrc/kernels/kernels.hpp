// Casts and quantization of contiguous floats, with the results that torch gives.
#pragma once

#include "span.hpp"

namespace lazyload {

enum class Type : u8 { kInteger, kFloat16, kBfloat16, kFloat32, kFloat64, kComplex };

constexpr bool is_float(Type type) { return type >= Type::kFloat16 && type <= Type::kFloat64; }

constexpr u64 float_bytes(Type type) {
  return type == Type::kFloat64 ? 8 : type == Type::kFloat32 ? 4 : 2;
}

// The bits of a float32: its magnitude's, infinity's, and the least that each type rounds to that.
constexpr u32 kMagnitude = 0x7FFFFFFF;
constexpr u32 kInfinity = 0x7F800000;
constexpr u32 overflow_from(Type type) {
  return type == Type::kFloat16 ? 0x477FF000 : type == Type::kBfloat16 ? 0x7F7F8000 : kInfinity;
}

// What a weight's value becomes, once it is divided by its scale.
enum class Code : u8 {
  // GLM-130B's: rounded to float16 first, and signed. An even column is the high nibble.
  kSigned8,
  kSigned4,
  // compressed-tensors': rounded to the weight's own type first. Integers have 128 or 8 added,
  // and an even column is the low nibble.
  kOffset8,
  kOffset4,
  kFloat8,  // e4m3fn
};

constexpr bool is_glms(Code code) { return code <= Code::kSigned4; }
constexpr u64 code_bits(Code code) {
  return code == Code::kSigned4 || code == Code::kOffset4 ? 4 : 8;
}
constexpr float highest(Code code) {
  return code == Code::kFloat8 ? 448 : code_bits(code) == 8 ? 127 : 7;
}
constexpr float lowest(Code code) {
  return -highest(code) - (is_glms(code) || code == Code::kFloat8 ? 0 : 1);
}

// The bits of 2^-6 as a float32, below which a float8 is subnormal.
constexpr u32 kLeastNormalFloat8 = 121 << 23;

// No pointer need be aligned. Only `cast` takes float64, and only as its source.
struct Kernels {
  const char* name;
  // Rounds to nearest even. False if a finite value became infinite.
  bool (*cast)(Type to_type, u8* to, Type from_type, const u8* from, u64 count);
  // The next two take `groups` runs of `count` values, one after the other.
  // Raises each of `bits` to its run's largest magnitude as a float32. A NaN is above kInfinity.
  void (*largest)(u32* bits, Type type, const u8* from, u64 groups, u64 count);
  // Divides each run by its divisor, clamps, and rounds to nearest even.
  void (*quantize)(Code code, u8* to, Type type, const u8* from, u64 groups, u64 count,
                   const float* divisors);
  // Casts 16-bit floats to float32 past the cache, and meanwhile fetches as many that follow them.
  // Other threads see the result after a fence. Null where there are no such stores.
  void (*stream_wide)(u8* to, Type from_type, const u8* from, u64 count) = nullptr;
};

const Kernels& scalar_kernels();
// Null where the processor, or the compiler, lacks the instructions.
const Kernels* avx2_kernels();
const Kernels* avx512_kernels();
const Kernels* neon_kernels();

// Every implementation that can run here, best first. The last is the scalar one.
const std::vector<const Kernels*>& all_kernels();
inline const Kernels& kernels() { return *all_kernels().front(); }

}  // namespace lazyload
