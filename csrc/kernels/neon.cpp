#include "kernels/kernels.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>

namespace lazyload {
namespace {

#define LAZYLOAD_VECTOR
constexpr u64 kLanes = 4;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = u32 __attribute__((vector_size(4 * kLanes)));

Words widen(const u8* from) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(from))); }

void narrow(u8* to, Words words) { vst1_u8(to, vreinterpret_u8_u16(vmovn_u32(words))); }

Floats from_halves(const u8* from) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from))); }

void to_halves(u8* to, Floats values) { vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(values))); }

Floats through_half(Floats values) { return vcvt_f32_f16(vcvt_f16_f32(values)); }

Words round(Floats values) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(values)); }

Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }

Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }

u32 most_of(Words words) { return vmaxvq_u32(words); }

uint8x16_t bytes_of(Words a, Words b, Words c, Words d) {
  return vcombine_u8(vmovn_u16(vcombine_u16(vmovn_u32(a), vmovn_u32(b))),
                     vmovn_u16(vcombine_u16(vmovn_u32(c), vmovn_u32(d))));
}

void store_bytes(u8* to, Words a, Words b, Words c, Words d) { vst1q_u8(to, bytes_of(a, b, c, d)); }

void store_nibbles(u8* to, bool is_even_high, Words a, Words b, Words c, Words d) {
  const uint16x8_t pairs = vreinterpretq_u16_u8(bytes_of(a, b, c, d));
  const uint8x8_t even = vmovn_u16(pairs), odd = vshrn_n_u16(pairs, 8);
  vst1_u8(to, is_even_high ? vsli_n_u8(odd, even, 4) : vsli_n_u8(even, odd, 4));
}

#include "kernels/vector.hpp"

}  // namespace

const Kernels* neon_kernels() {
  static constexpr Kernels kKernels{"neon", cast, largest, quantize};
  return &kKernels;
}

}  // namespace lazyload
#else
const lazyload::Kernels* lazyload::neon_kernels() { return nullptr; }
#endif
