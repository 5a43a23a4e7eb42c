// The scalar reference. It also does the ends that fill no vector.
#include "kernels/kernels.hpp"

#include <cmath>
#include <cstring>

namespace lazyload {
namespace {

using u16 = std::uint16_t;

template <typename T>
T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

u32 bits_of(float value) { return read<u32>(&value); }
float float_of(u32 bits) { return read<float>(&bits); }

float from_half(u16 half) {
  const u32 sign = u32{half & 0x8000u} << 16, magnitude = half & 0x7FFF;
  if (magnitude < 0x400) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24f));
  return float_of(sign | ((magnitude << 13) + (magnitude >= 0x7C00 ? 0x70000000 : 0x38000000)));
}

u32 shift_to_even(u32 value, int shift) {
  return (value + (1u << (shift - 1)) - 1 + (value >> shift & 1)) >> shift;
}

u16 to_half(float value) {
  const u32 sign = bits_of(value) >> 16 & 0x8000, magnitude = bits_of(value) & kMagnitude;
  if (magnitude > kInfinity) return static_cast<u16>(sign | 0x7E00);
  if (magnitude >= overflow_from(Type::kFloat16)) return static_cast<u16>(sign | 0x7C00);
  const int exponent = static_cast<int>(magnitude >> 23) - 127;
  if (exponent >= -14) return static_cast<u16>(sign | shift_to_even(magnitude - 0x38000000, 13));
  if (exponent < -25) return static_cast<u16>(sign);
  return static_cast<u16>(sign | shift_to_even((magnitude & 0x7FFFFF) | 0x800000, -1 - exponent));
}

u16 to_bfloat(float value) {
  return static_cast<u16>(std::isnan(value) ? 0x7FC0 : shift_to_even(bits_of(value), 16));
}

float load(Type type, const u8* from, u64 index) {
  const u8* at = from + index * float_bytes(type);
  if (type == Type::kFloat16) return from_half(read<u16>(at));
  if (type == Type::kBfloat16) return float_of(u32{read<u16>(at)} << 16);
  return type == Type::kFloat32 ? read<float>(at) : static_cast<float>(read<double>(at));
}

bool cast(Type to_type, u8* to, Type from_type, const u8* from, u64 count) {
  bool fits = true;
  for (u64 n = 0; n < count; ++n) {
    const float value = load(from_type, from, n);
    const bool was_finite = from_type == Type::kFloat64 ? std::isfinite(read<double>(from + 8 * n))
                                                        : std::isfinite(value);
    fits &= !was_finite || (bits_of(value) & kMagnitude) < overflow_from(to_type);
    if (to_type == Type::kFloat32) {
      std::memcpy(to + 4 * n, &value, 4);
    } else {
      const u16 narrow = to_type == Type::kFloat16 ? to_half(value) : to_bfloat(value);
      std::memcpy(to + 2 * n, &narrow, 2);
    }
  }
  return fits;
}

void largest(u32* bits, Type type, const u8* from, u64 groups, u64 count) {
  for (u64 n = 0; n < groups * count; ++n) {
    bits[n / count] = std::max(bits[n / count], bits_of(load(type, from, n)) & kMagnitude);
  }
}

float round_to(Type type, float value) {
  if (type == Type::kFloat16) return from_half(to_half(value));
  return type == Type::kBfloat16 ? float_of(u32{to_bfloat(value)} << 16) : value;
}

// Of a value inside the range.
u8 to_float8(float value) {
  const u32 sign = bits_of(value) >> 24 & 0x80, magnitude = bits_of(value) & kMagnitude;
  if (magnitude < kLeastNormalFloat8) {
    return static_cast<u8>(sign | std::lrint(float_of(magnitude) * 0x1p9f));
  }
  return static_cast<u8>(sign | shift_to_even(magnitude - (120 << 23), 20));
}

void quantize(Code code, u8* to, Type type, const u8* from, u64 groups, u64 count,
              const float* divisors) {
  const u64 bits = code_bits(code);
  const auto level = [&](u64 n) {
    const float quotient =
        round_to(is_glms(code) ? Type::kFloat16 : type, load(type, from, n) / divisors[n / count]);
    const float clamped = std::clamp(quotient, lowest(code), highest(code));
    if (code == Code::kFloat8) return to_float8(clamped);
    return static_cast<u8>(std::lrint(clamped) + (is_glms(code) ? 0 : 1 << (bits - 1)));
  };
  for (u64 n = 0; n < groups * count * bits / 8; ++n) {
    const u64 high = 2 * n + !is_glms(code);
    to[n] = bits == 8 ? level(n) : static_cast<u8>(level(high) << 4 | (level(high ^ 1) & 15));
  }
}

}  // namespace

const Kernels& scalar_kernels() {
  static constexpr Kernels kScalar{"scalar", cast, largest, quantize};
  return kScalar;
}

const std::vector<const Kernels*>& all_kernels() {
  static const auto found = [] {
    std::vector<const Kernels*> all;
    for (const Kernels* each : {avx512_kernels(), avx2_kernels(), neon_kernels()}) {
      if (each) all.push_back(each);
    }
    all.push_back(&scalar_kernels());
    return all;
  }();
  return found;
}

}  // namespace lazyload
