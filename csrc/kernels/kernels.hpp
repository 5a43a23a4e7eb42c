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

// No pointer need be aligned. Only `cast` takes float64, and only as its source.
struct Kernels {
  const char* name;
  // Rounds to nearest even. False if a finite value became infinite.
  bool (*cast)(Type to_type, u8* to, Type from_type, const u8* from, u64 count);
  // The bits of the largest magnitude as a float32, which are above kInfinity for a NaN.
  u32 (*largest)(Type type, const u8* from, u64 count);
  // clamp(round(float16(value / divisor))) in 8 or 4 bits. An even column is the high nibble.
  void (*quantize)(int bits, u8* to, Type type, const u8* from, u64 count, float divisor);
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
