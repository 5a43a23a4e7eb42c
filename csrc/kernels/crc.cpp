#include "kernels/crc.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace lazyload {
namespace {

// Polynomials are bit-reflected, as in zlib: the top bit is x^0.
constexpr u32 kPolynomial = 0xEDB88320;
constexpr u32 kOne = 0x80000000;
constexpr u64 kCacheLine = 64;
constexpr u64 kMinStreamBytes = 16 * KiB;

constexpr u32 times_x(u32 a) { return (a >> 1) ^ (a & 1 ? kPolynomial : 0); }

constexpr u32 multiply(u32 a, u32 b) {
  u32 product = 0;
  for (; a != 0; a <<= 1, b = times_x(b)) product ^= a & kOne ? b : 0;
  return product;
}

constexpr u32 x_to_the(u64 exponent) {
  u32 result = kOne;
  for (u32 square = times_x(kOne); exponent != 0; exponent >>= 1) {
    if (exponent & 1) result = multiply(result, square);
    square = multiply(square, square);
  }
  return result;
}

// kShifts[n] moves a remainder 2^n bytes further from the message's end.
constexpr auto kShifts = [] {
  std::array<u32, 64> shifts{x_to_the(8)};
  for (size_t n = 1; n < shifts.size(); ++n) shifts[n] = multiply(shifts[n - 1], shifts[n - 1]);
  return shifts;
}();

// kTables[n][b] is the remainder of byte b followed by n zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<u32, 256>, 8> tables{};
  for (u32 n = 0; n < 8; ++n) {
    const u32 factor = x_to_the(8 * (n + 1));
    for (u32 byte = 0; byte < 256; ++byte) tables[n][byte] = multiply(factor, byte);
  }
  return tables;
}();

u32 by_table(u32 crc, u8* to, const u8* from, u64 nbytes) {
  if (to && nbytes) std::memcpy(to, from, nbytes);
  u32 state = ~crc;
  for (; nbytes >= 8; nbytes -= 8, from += 8) {
    u64 word;
    std::memcpy(&word, from, 8);
    word ^= state;
    state = 0;
    for (int n = 0; n < 8; ++n) state ^= kTables[7 - n][(word >> 8 * n) & 255];
  }
  for (; nbytes > 0; --nbytes) state = (state >> 8) ^ kTables[0][(state ^ *from++) & 255];
  return ~state;
}

#if defined(__x86_64__)

constexpr u64 kPrefetchBytes = 2 * KiB;

u64 bytes_to_cache_line(const u8* address) {
  return -reinterpret_cast<std::uintptr_t>(address) % kCacheLine;
}

// The factors that move the two halves of a 128-bit lane `kBytes` further down the message.
template <u64 kBytes>
__m128i fold_factors() {
  constexpr u64 low = u64{x_to_the(8 * kBytes + 32)} << 1;
  constexpr u64 high = u64{x_to_the(8 * kBytes - 32)} << 1;
  return _mm_set_epi64x(high, low);
}

__m128i load128(const u8* from) { return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)); }

__attribute__((target("pclmul"))) __m128i fold(__m128i lane, __m128i factors, __m128i next) {
  return _mm_clmulepi64_si128(lane, factors, 0x00) ^ _mm_clmulepi64_si128(lane, factors, 0x11) ^
         next;
}

// Folding keeps the remainder, so the folded lanes are a short message with the same CRC.
__attribute__((target("pclmul"))) u32 finish(const void* lanes, u64 nbytes) {
  const u8* bytes = static_cast<const u8*>(lanes);
  __m128i last = load128(bytes);
  for (u64 at = 16; at < nbytes; at += 16)
    last = fold(last, fold_factors<16>(), load128(bytes + at));
  return by_table(~u32{0}, nullptr, reinterpret_cast<const u8*>(&last), 16);
}

// The two `Wide` loops take whole steps only, and a destination on a cache line.
__attribute__((target("pclmul"))) u32 fold_128(u32 crc, u8* to, const u8* from, u64 nbytes) {
  const __m128i factors = fold_factors<64>();
  __m128i lanes[4] = {};
  __m128i seed = _mm_cvtsi32_si128(static_cast<int>(~crc));
  for (u64 at = 0; at < nbytes; at += 64) {
    __builtin_prefetch(from + at + kPrefetchBytes);
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) {
      const __m128i next = load128(from + at + 16 * n);
      if (to) _mm_stream_si128(reinterpret_cast<__m128i*>(to + at) + n, next);
      lanes[n] = fold(lanes[n], factors, next ^ seed);
      seed = _mm_setzero_si128();
    }
  }
  return finish(lanes, sizeof lanes);
}

#if defined(__clang__) || __GNUC__ >= 8
#define LAZYLOAD_AVX512
__attribute__((target("avx512f,vpclmulqdq"))) u32 fold_512(u32 crc, u8* to, const u8* from,
                                                           u64 nbytes) {
  const __m512i factors = _mm512_maskz_broadcast_i32x4(0xFFFF, fold_factors<256>());
  __m512i lanes[4] = {};
  __m512i seed = _mm512_maskz_set1_epi32(1, static_cast<int>(~crc));
  for (u64 at = 0; at < nbytes; at += 256) {
#pragma GCC unroll 4
    for (int n = 0; n < 4; ++n) {
      __builtin_prefetch(from + at + 64 * n + kPrefetchBytes);
      const __m512i next = _mm512_loadu_si512(from + at + 64 * n);
      if (to) _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at) + n, next);
      lanes[n] = _mm512_clmulepi64_epi128(lanes[n], factors, 0x00) ^
                 _mm512_clmulepi64_epi128(lanes[n], factors, 0x11) ^ next ^ seed;
      seed = _mm512_setzero_si512();
    }
  }
  return finish(lanes, sizeof lanes);
}
#endif

// Gives `Wide` the aligned middle of the bytes, and `Narrow` both ends.
template <CrcKernel Wide, u64 kStep, CrcKernel Narrow>
u32 in_steps(u32 crc, u8* to, const u8* from, u64 nbytes) {
  const u64 head = bytes_to_cache_line(to);
  if (nbytes < head + kStep) return Narrow(crc, to, from, nbytes);
  const u64 tail = head + round_down(nbytes - head, kStep);
  crc = Narrow(crc, to, from, head);
  crc = Wide(crc, to ? to + head : nullptr, from + head, tail - head);
  if (to) _mm_sfence();
  return Narrow(crc, to ? to + tail : nullptr, from + tail, nbytes - tail);
}

std::vector<CrcKernel> detect_kernels() {
  constexpr CrcKernel sse = in_steps<fold_128, 64, by_table>;
  if (!__builtin_cpu_supports("pclmul")) return {by_table};
#ifdef LAZYLOAD_AVX512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
    return {in_steps<fold_512, 256, sse>, sse, by_table};
  }
#endif
  return {sse, by_table};
}

#elif defined(__aarch64__)

u32 by_instruction(u32 crc, u8* to, const u8* from, u64 nbytes) {
  const u64 whole = round_down(nbytes, 8);
  u32 state = ~crc;
  for (u64 at = 0; at < whole; at += 8) {
    u64 word;
    std::memcpy(&word, from + at, 8);
    if (to) std::memcpy(to + at, &word, 8);
    // Assembly, because gcc and clang disagree on how one function enables the extension.
    asm(".arch_extension crc\n\tcrc32x %w0, %w0, %x1" : "+r"(state) : "r"(word));
  }
  return by_table(~state, to ? to + whole : nullptr, from + whole, nbytes - whole);
}

std::vector<CrcKernel> detect_kernels() {
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) return {by_instruction, by_table};
  return {by_table};
}

#else

std::vector<CrcKernel> detect_kernels() { return {by_table}; }

#endif

}  // namespace

const std::vector<CrcKernel>& crc_kernels() {
  static const std::vector<CrcKernel> kernels = detect_kernels();
  return kernels;
}

u32 crc32(u32 crc, const u8* data, u64 nbytes) {
  return crc_kernels().front()(crc, nullptr, data, nbytes);
}

u32 crc32_copy(u32 crc, u8* to, const u8* from, u64 nbytes) {
  if (nbytes >= kMinStreamBytes) return crc_kernels().front()(crc, to, from, nbytes);
  std::memcpy(to, from, nbytes);
  return crc32(crc, from, nbytes);
}

void stream_copy(u8* to, const u8* from, u64 nbytes) {
  u64 at = 0;
#if defined(__x86_64__)
  if (nbytes >= kMinStreamBytes) {
    at = bytes_to_cache_line(to);
    std::memcpy(to, from, at);
    for (; at + kCacheLine <= nbytes; at += kCacheLine) {
      __builtin_prefetch(from + at + kPrefetchBytes);
      for (int n = 0; n < 4; ++n) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at) + n, load128(from + at + 16 * n));
      }
    }
    _mm_sfence();
  }
#endif
  std::memcpy(to + at, from + at, nbytes - at);
}

void fence_streams() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

u32 crc32_shift(u32 crc, u64 nbytes_after) {
  for (size_t bit = 0; nbytes_after != 0; ++bit, nbytes_after >>= 1) {
    if (nbytes_after & 1) crc = multiply(crc, kShifts[bit]);
  }
  return crc;
}

u32 crc32_rows(const u8* from, u64 from_stride, u64 run, u64 count, u64 record_stride) {
  const u32 shift = count > 1 ? crc32_shift(kOne, record_stride) : kOne;
  u32 sum = 0;
  for (u64 row = 0; row < count; ++row) {
    sum = multiply(sum, shift) ^ crc32(0, from + row * from_stride, run);
  }
  return sum;
}

}  // namespace lazyload
