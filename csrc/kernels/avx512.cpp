#include "kernels/kernels.hpp"

#if defined(__x86_64__) && (defined(__clang__) || __GNUC__ >= 8)
#include <immintrin.h>

namespace lazyload {
namespace {

#define LAZYLOAD_VECTOR __attribute__((target("avx512f,avx512bw")))
#define LAZYLOAD_STREAM _mm512_stream_ps
constexpr u64 kLanes = 16;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));
// The masked forms, since GCC warns of the undefined values that the plain ones start from.
constexpr __mmask16 kAll = 0xFFFF;

LAZYLOAD_VECTOR __m512i raw(Words words) { return reinterpret_cast<__m512i>(words); }

LAZYLOAD_VECTOR __m256i load256(const u8* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

LAZYLOAD_VECTOR void store256(u8* to, __m256i value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
}

LAZYLOAD_VECTOR Words widen(const u8* from) {
  return reinterpret_cast<Words>(_mm512_maskz_cvtepu16_epi32(kAll, load256(from)));
}

LAZYLOAD_VECTOR void narrow(u8* to, Words words) {
  store256(to, _mm512_maskz_cvtepi32_epi16(kAll, raw(words)));
}

LAZYLOAD_VECTOR Floats from_halves(const u8* from) {
  return _mm512_maskz_cvtph_ps(kAll, load256(from));
}

LAZYLOAD_VECTOR void to_halves(u8* to, Floats values) {
  store256(to, _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
}

LAZYLOAD_VECTOR Floats through_half(Floats values) {
  return _mm512_maskz_cvtph_ps(kAll,
                               _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
}

LAZYLOAD_VECTOR Words round(Floats values) {
  return reinterpret_cast<Words>(_mm512_maskz_cvtps_epi32(kAll, values));
}

LAZYLOAD_VECTOR Floats minimum(Floats a, Floats b) { return _mm512_maskz_min_ps(kAll, a, b); }

LAZYLOAD_VECTOR Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(kAll, a, b); }

LAZYLOAD_VECTOR inline u32 most_of(Words words) {
  __m512i most = raw(words);
  most = _mm512_maskz_max_epu32(kAll, most, _mm512_maskz_alignr_epi32(kAll, most, most, 8));
  most = _mm512_maskz_max_epu32(kAll, most, _mm512_maskz_alignr_epi32(kAll, most, most, 4));
  most = _mm512_maskz_max_epu32(kAll, most, _mm512_maskz_alignr_epi32(kAll, most, most, 2));
  most = _mm512_maskz_max_epu32(kAll, most, _mm512_maskz_alignr_epi32(kAll, most, most, 1));
  return reinterpret_cast<Words>(most)[0];
}

LAZYLOAD_VECTOR inline __m512i bytes_of(Words a, Words b, Words c, Words d) {
  const __m512i by_quarters =
      _mm512_packs_epi16(_mm512_packs_epi32(raw(a), raw(b)), _mm512_packs_epi32(raw(c), raw(d)));
  const Words order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return _mm512_maskz_permutexvar_epi32(kAll, raw(order), by_quarters);
}

LAZYLOAD_VECTOR inline void store_bytes(u8* to, Words a, Words b, Words c, Words d) {
  _mm512_storeu_si512(to, bytes_of(a, b, c, d));
}

LAZYLOAD_VECTOR inline void store_nibbles(u8* to, bool is_even_high, Words a, Words b, Words c,
                                          Words d) {
  const __m512i nibbles = bytes_of(a, b, c, d) & _mm512_set1_epi8(15);
  const __m512i pairs =
      _mm512_maddubs_epi16(nibbles, _mm512_set1_epi16(is_even_high ? 0x0110 : 0x1001));
  store256(to, _mm512_maskz_cvtepi16_epi8(~__mmask32{0}, pairs));
}

#include "kernels/vector.hpp"

}  // namespace

const Kernels* avx512_kernels() {
  static constexpr Kernels kKernels{"avx512", cast, largest, quantize, stream_wide};
  return __builtin_cpu_supports("avx512bw") ? &kKernels : nullptr;
}

}  // namespace lazyload
#else
const lazyload::Kernels* lazyload::avx512_kernels() { return nullptr; }
#endif
