#include "kernels/kernels.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

namespace lazyload {
namespace {

#define LAZYLOAD_VECTOR __attribute__((target("avx2,f16c")))
#define LAZYLOAD_STREAM _mm256_stream_ps
constexpr u64 kLanes = 8;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));

LAZYLOAD_VECTOR __m256i raw(Words words) { return reinterpret_cast<__m256i>(words); }

__m128i load128(const u8* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }

void store128(u8* to, __m128i value) { _mm_storeu_si128(reinterpret_cast<__m128i*>(to), value); }

LAZYLOAD_VECTOR Words widen(const u8* from) {
  return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(load128(from)));
}

LAZYLOAD_VECTOR void narrow(u8* to, Words words) {
  store128(to, _mm_packus_epi32(_mm256_castsi256_si128(raw(words)),
                                _mm256_extracti128_si256(raw(words), 1)));
}

LAZYLOAD_VECTOR Floats from_halves(const u8* from) { return _mm256_cvtph_ps(load128(from)); }

LAZYLOAD_VECTOR void to_halves(u8* to, Floats values) {
  store128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

LAZYLOAD_VECTOR Floats through_half(Floats values) {
  return _mm256_cvtph_ps(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

LAZYLOAD_VECTOR Words round(Floats values) {
  return reinterpret_cast<Words>(_mm256_cvtps_epi32(values));
}

LAZYLOAD_VECTOR Floats minimum(Floats a, Floats b) { return _mm256_min_ps(a, b); }

LAZYLOAD_VECTOR Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }

LAZYLOAD_VECTOR inline u32 most_of(Words words) {
  __m256i most = _mm256_max_epu32(raw(words), _mm256_permute4x64_epi64(raw(words), 0x4E));
  most = _mm256_max_epu32(most, _mm256_shuffle_epi32(most, 0x4E));
  return reinterpret_cast<Words>(_mm256_max_epu32(most, _mm256_shuffle_epi32(most, 0xB1)))[0];
}

LAZYLOAD_VECTOR inline __m256i bytes_of(Words a, Words b, Words c, Words d) {
  const __m256i by_halves =
      _mm256_packs_epi16(_mm256_packs_epi32(raw(a), raw(b)), _mm256_packs_epi32(raw(c), raw(d)));
  return _mm256_permutevar8x32_epi32(by_halves, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

LAZYLOAD_VECTOR inline void store_bytes(u8* to, Words a, Words b, Words c, Words d) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), bytes_of(a, b, c, d));
}

LAZYLOAD_VECTOR inline void store_nibbles(u8* to, bool is_even_high, Words a, Words b, Words c,
                                          Words d) {
  const __m256i nibbles = bytes_of(a, b, c, d) & _mm256_set1_epi8(15);
  const __m256i pairs =
      _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(is_even_high ? 0x0110 : 0x1001));
  store128(to, _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1)));
}

#include "kernels/vector.hpp"

}  // namespace

const Kernels* avx2_kernels() {
  static constexpr Kernels kKernels{"avx2", cast, largest, quantize, stream_wide};
  unsigned a, b, c = 0, d;
  __get_cpuid(1, &a, &b, &c, &d);  // older compilers know no "f16c"
  return __builtin_cpu_supports("avx2") && (c & bit_F16C) ? &kKernels : nullptr;
}

}  // namespace lazyload
#else
const lazyload::Kernels* lazyload::avx2_kernels() { return nullptr; }
#endif
