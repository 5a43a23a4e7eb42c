// The kernels' loops, for any vector width. Each instruction set's file includes this once, after
// it has defined LAZYLOAD_VECTOR, kLanes, Floats, Words, and these:
//   widen, narrow             16-bit integers to and from Words
//   from_halves, to_halves    float16 to and from Floats
//   through_half, round       Floats to the nearest float16, and to the nearest integer
//   store_bytes               the low bytes of four Words
//   store_nibbles             the same, two to a byte
#pragma once

template <Type kType>
LAZYLOAD_VECTOR inline Floats load(const u8* from, u64 index) {
  from += index * float_bytes(kType);
  if constexpr (kType == Type::kFloat16) return from_halves(from);
  if constexpr (kType == Type::kBfloat16) return reinterpret_cast<Floats>(widen(from) << 16);
  Floats values;
  __builtin_memcpy(&values, from, sizeof values);
  return values;
}

template <Type kTo, Type kFrom>
LAZYLOAD_VECTOR bool cast_from(u8* to, const u8* from, u64 count) {
  constexpr u32 kLimit = overflow_from(kTo);
  constexpr bool kMayOverflow = kTo != Type::kFloat32 && kFrom != Type::kFloat16;
  // The least distance above the limit. Magnitudes below it wrap to large numbers.
  Words least = ~Words{};
  for (u64 n = 0; n < count; n += kLanes) {
    const Floats values = load<kFrom>(from, n);
    const Words bits = reinterpret_cast<Words>(values), above = (bits & kMagnitude) - kLimit;
    if constexpr (kMayOverflow) least = above < least ? above : least;
    if constexpr (kTo == Type::kFloat16) {
      to_halves(to + 2 * n, values);
    } else if constexpr (kTo == Type::kBfloat16) {
      const Words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
      narrow(to + 2 * n, values == values ? rounded : Words{} + 0x7FC0);
    } else {
      __builtin_memcpy(to + 4 * n, &values, sizeof values);
    }
  }
  for (u64 lane = 0; lane < kLanes; ++lane) {
    if (least[lane] < kInfinity - kLimit) return false;
  }
  return true;
}

template <Type kType>
LAZYLOAD_VECTOR u32 largest_of(const u8* from, u64 count) {
  Words most[2] = {};
  for (u64 n = 0; n < count; n += 2 * kLanes) {
    const Words a = reinterpret_cast<Words>(load<kType>(from, n)) & kMagnitude;
    const Words b = reinterpret_cast<Words>(load<kType>(from, n + kLanes)) & kMagnitude;
    most[0] = a > most[0] ? a : most[0];
    most[1] = b > most[1] ? b : most[1];
  }
  u32 bits = 0;
  for (u64 lane = 0; lane < 2 * kLanes; ++lane) {
    bits = std::max<u32>(bits, most[lane / kLanes][lane % kLanes]);
  }
  return bits;
}

template <Type kType>
LAZYLOAD_VECTOR inline Words level(const u8* from, u64 index, float divisor, Floats top) {
  Floats quotient = through_half(load<kType>(from, index) / divisor);
  quotient = quotient < top ? quotient : top;
  return round(quotient > -top ? quotient : -top);
}

template <Type kType>
LAZYLOAD_VECTOR void quantize_from(int bits, u8* to, const u8* from, u64 count, float divisor) {
  const Floats top = Floats{} + (bits == 8 ? 127.0f : 7.0f);
  for (u64 n = 0; n < count; n += 4 * kLanes) {
    const Words a = level<kType>(from, n, divisor, top);
    const Words b = level<kType>(from, n + kLanes, divisor, top);
    const Words c = level<kType>(from, n + 2 * kLanes, divisor, top);
    const Words d = level<kType>(from, n + 3 * kLanes, divisor, top);
    bits == 8 ? store_bytes(to + n, a, b, c, d) : store_nibbles(to + n / 2, a, b, c, d);
  }
}

// Calls `function` with the type as a constant.
template <typename Function>
auto with_type(Type type, Function function) {
  if (type == Type::kFloat16) return function(std::integral_constant<Type, Type::kFloat16>{});
  if (type == Type::kBfloat16) return function(std::integral_constant<Type, Type::kBfloat16>{});
  return function(std::integral_constant<Type, Type::kFloat32>{});
}

inline bool cast(Type to_type, u8* to, Type from_type, const u8* from, u64 count) {
  const u64 whole = from_type == Type::kFloat64 ? 0 : round_down(count, kLanes);
  const bool fits = with_type(to_type, [&](auto target) {
    return with_type(from_type, [&](auto source) {
      return cast_from<decltype(target)::value, decltype(source)::value>(to, from, whole);
    });
  });
  return scalar_kernels().cast(to_type, to + whole * float_bytes(to_type), from_type,
                               from + whole * float_bytes(from_type), count - whole) &&
         fits;
}

inline u32 largest(Type type, const u8* from, u64 count) {
  const u64 whole = round_down(count, 2 * kLanes);
  return std::max(
      with_type(type,
                [&](auto source) { return largest_of<decltype(source)::value>(from, whole); }),
      scalar_kernels().largest(type, from + whole * float_bytes(type), count - whole));
}

inline void quantize(int bits, u8* to, Type type, const u8* from, u64 count, float divisor) {
  const u64 whole = round_down(count, 4 * kLanes);
  with_type(type, [&](auto source) {
    quantize_from<decltype(source)::value>(bits, to, from, whole, divisor);
  });
  scalar_kernels().quantize(bits, to + whole * bits / 8, type, from + whole * float_bytes(type),
                            count - whole, divisor);
}
