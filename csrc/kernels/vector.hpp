// The kernels' loops, for any vector width. Each instruction set's file includes this once, after
// it has defined LAZYLOAD_VECTOR, kLanes, Floats, Words, and these:
//   widen, narrow             16-bit integers to and from Words
//   from_halves, to_halves    float16 to and from Floats
//   through_half, round       Floats to the nearest float16, and to the nearest integer
//   minimum, maximum          of two Floats
//   most_of                   the largest of Words
//   store_bytes               four Words, from -128 to 127, as bytes
//   store_nibbles             their low nibbles, two to a byte
// It may define LAZYLOAD_STREAM, an aligned store of Floats that bypasses the cache.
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

// Of which the high half is the nearest bfloat16, unless the value is a NaN.
LAZYLOAD_VECTOR inline Words bfloat_bits(Words bits) { return bits + 0x7FFF + (bits >> 16 & 1); }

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
      narrow(to + 2 * n, values == values ? bfloat_bits(bits) >> 16 : Words{} + 0x7FC0);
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
LAZYLOAD_VECTOR void largest_of(u32* bits, const u8* from, u64 groups, u64 count) {
  const u64 whole = round_down(count, 2 * kLanes);
  for (; groups > 0; --groups, ++bits, from += count * float_bytes(kType)) {
    Words most[2] = {};
    for (u64 n = 0; n < whole; n += 2 * kLanes) {
      const Words a = reinterpret_cast<Words>(load<kType>(from, n)) & kMagnitude;
      const Words b = reinterpret_cast<Words>(load<kType>(from, n + kLanes)) & kMagnitude;
      most[0] = a > most[0] ? a : most[0];
      most[1] = b > most[1] ? b : most[1];
    }
    *bits = std::max(*bits, most_of(most[0] > most[1] ? most[0] : most[1]));
    if (whole == count) continue;
    scalar_kernels().largest(bits, kType, from + whole * float_bytes(kType), 1, count - whole);
  }
}

// As a signed byte.
LAZYLOAD_VECTOR inline Words to_float8(Floats values) {
  const Words bits = reinterpret_cast<Words>(values), own = bits & kInfinity;
  const Words exponent = own > kLeastNormalFloat8 ? own : Words{} + kLeastNormalFloat8;
  // Adding 2^20 times that power of two leaves the rounded eighths of it in the last bits.
  const Floats sum =
      reinterpret_cast<Floats>(bits & kMagnitude) + reinterpret_cast<Floats>(exponent + (20 << 23));
  const Words eighths = reinterpret_cast<Words>(sum) & 31;
  return ((exponent - kLeastNormalFloat8) >> 20) + eighths - (bits >> 24 & 0x80);
}

template <Code kCode, Type kType>
LAZYLOAD_VECTOR inline Words level(const u8* from, u64 index, float divisor) {
  Floats quotient = load<kType>(from, index) / divisor;
  if constexpr (is_glms(kCode) || kType == Type::kFloat16) {
    quotient = through_half(quotient);
  } else if constexpr (kType == Type::kBfloat16) {
    quotient = reinterpret_cast<Floats>(bfloat_bits(reinterpret_cast<Words>(quotient)) & ~0xFFFFu);
  }
  quotient = maximum(minimum(quotient, Floats{} + highest(kCode)), Floats{} + lowest(kCode));
  if constexpr (kCode == Code::kFloat8) return to_float8(quotient);
  if constexpr (kCode == Code::kOffset8) return round(quotient) ^ ~0x7Fu;
  return round(quotient) + (kCode == Code::kOffset4 ? 8u : 0u);
}

template <Code kCode, Type kType>
LAZYLOAD_VECTOR void quantize_from(u8* to, const u8* from, u64 groups, u64 count,
                                   const float* divisors) {
  constexpr u64 kBits = code_bits(kCode);
  const u64 whole = round_down(count, 4 * kLanes);
  for (; groups > 0; --groups, ++divisors) {
    const float divisor = *divisors;
    for (u64 n = 0; n < whole; n += 4 * kLanes) {
      const Words a = level<kCode, kType>(from, n, divisor);
      const Words b = level<kCode, kType>(from, n + kLanes, divisor);
      const Words c = level<kCode, kType>(from, n + 2 * kLanes, divisor);
      const Words d = level<kCode, kType>(from, n + 3 * kLanes, divisor);
      kBits == 8 ? store_bytes(to + n, a, b, c, d)
                 : store_nibbles(to + n / 2, is_glms(kCode), a, b, c, d);
    }
    if (whole < count) {
      scalar_kernels().quantize(kCode, to + whole * kBits / 8, kType,
                                from + whole * float_bytes(kType), 1, count - whole, divisors);
    }
    to += count * kBits / 8;
    from += count * float_bytes(kType);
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

#ifdef LAZYLOAD_STREAM
template <Type kFrom>
LAZYLOAD_VECTOR void stream_from(u8* to, const u8* from, u64 count) {
  for (u64 n = 0; n < count; n += kLanes) {
    __builtin_prefetch(from + 2 * (count + n), 0, 2);
    LAZYLOAD_STREAM(reinterpret_cast<float*>(to) + n, load<kFrom>(from, n));
  }
}

inline void stream_wide(u8* to, Type from_type, const u8* from, u64 count) {
  const u64 gap = -reinterpret_cast<u64>(to) % sizeof(Floats);
  const u64 head = gap % 4 ? count : std::min(count, gap / 4);
  const u64 end = head + round_down(count - head, kLanes);
  cast(Type::kFloat32, to, from_type, from, head);
  const auto body =
      from_type == Type::kFloat16 ? stream_from<Type::kFloat16> : stream_from<Type::kBfloat16>;
  body(to + 4 * head, from + 2 * head, end - head);
  cast(Type::kFloat32, to + 4 * end, from_type, from + 2 * end, count - end);
}
#endif

inline void largest(u32* bits, Type type, const u8* from, u64 groups, u64 count) {
  with_type(type,
            [&](auto source) { largest_of<decltype(source)::value>(bits, from, groups, count); });
}

inline void quantize(Code code, u8* to, Type type, const u8* from, u64 groups, u64 count,
                     const float* divisors) {
  with_type(type, [&](auto source) {
    constexpr Type kType = decltype(source)::value;
    const auto by_code = {
        quantize_from<Code::kSigned8, kType>, quantize_from<Code::kSigned4, kType>,
        quantize_from<Code::kOffset8, kType>, quantize_from<Code::kOffset4, kType>,
        quantize_from<Code::kFloat8, kType>};
    by_code.begin()[static_cast<int>(code)](to, from, groups, count, divisors);
  });
}
