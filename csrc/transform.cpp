#include "transform.hpp"

#include <cstring>

namespace lazyload {
namespace {

constexpr u64 kFixBlockBytes = 8 * KiB;

template <typename Word, typename Change>
void change_each(u8* to, const u8* from, u64 nbytes, Change change) {
  for (u64 at = 0; at < nbytes; at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, from + at, sizeof word);
    word = static_cast<Word>(change(word, at / sizeof word));
    std::memcpy(to + at, &word, sizeof word);
  }
}

template <typename Word>
void swap_bytes(u8* to, const u8* from, u64 nbytes) {
  using Pairs = std::uint16_t __attribute__((vector_size(16)));
  const u64 whole = sizeof(Word) == 2 ? round_down(nbytes, sizeof(Pairs)) : 0;
  for (u64 at = 0; at < whole; at += sizeof(Pairs)) {
    Pairs pairs;
    std::memcpy(&pairs, from + at, sizeof pairs);
    pairs = pairs << 8 | pairs >> 8;
    std::memcpy(to + at, &pairs, sizeof pairs);
  }
  change_each<Word>(to + whole, from + whole, nbytes - whole, [](Word word, u64) {
    return __builtin_bswap64(word) >> (64 - 8 * sizeof(Word));
  });
}

// A word is a number, or one part of a complex one.
template <typename Word>
void fix_words(const Transform& transform, u8* to, const u8* from, u64 nbytes) {
  if (transform.fixes & Transform::kSwap) {
    swap_bytes<Word>(to, from, nbytes);
    from = to;
  }
  if (transform.fixes == Transform::kSwap) return;
  const bool negates = transform.fixes & Transform::kNegate;
  const bool conjugates = transform.fixes & Transform::kConjugate;
  change_each<Word>(to, from, nbytes, [&](Word word, u64 index) {
    if (negates == (conjugates && index % 2)) return u64{word};
    return transform.from == Type::kInteger ? -u64{word} : word ^ u64{1} << (8 * sizeof(Word) - 1);
  });
}

u64 word_bytes(const Transform& transform) {
  return transform.from_bytes / (transform.from == Type::kComplex ? 2 : 1);
}

void fix(const Transform& transform, u8* to, const u8* from, u64 nbytes) {
  switch (word_bytes(transform)) {
    case 1:
      return fix_words<u8>(transform, to, from, nbytes);
    case 2:
      return fix_words<std::uint16_t>(transform, to, from, nbytes);
    case 4:
      return fix_words<u32>(transform, to, from, nbytes);
    default:
      return fix_words<u64>(transform, to, from, nbytes);
  }
}

}  // namespace

Transform Transform::decode(u64 field) {
  if (field >> 8 == 0) return {};
  const u64 nbytes = field >> 20 & 0xFFF;
  Transform t{static_cast<Type>(field >> 8 & 15),
              static_cast<Type>(field >> 12 & 15),
              static_cast<u8>(field >> 16 & 7),
              static_cast<u8>(nbytes),
              static_cast<u8>(nbytes),
              static_cast<u32>(field >> 32)};
  const bool is_sized = nbytes <= kMaxElementBytes && (nbytes & (nbytes - 1)) == 0 &&
                        word_bytes(t) >= 1 && word_bytes(t) <= 8 &&
                        (!is_float(t.from) || nbytes == float_bytes(t.from));
  const bool is_cast = is_float(t.from) && is_float(t.to) && t.to != Type::kFloat64;
  require(t.from <= Type::kComplex && is_sized && (t.from == t.to || is_cast) &&
              (t.from == Type::kComplex || !(t.fixes & kConjugate)),
          "a transform is not known");
  if (is_cast) t.to_bytes = static_cast<u8>(float_bytes(t.to));
  return t;
}

void Transform::apply(u8* to_data, const u8* from_data, u64 count) const {
  if (is_plain()) return static_cast<void>(std::memcpy(to_data, from_data, count * from_bytes));
  if (from == to) return fix(*this, to_data, from_data, count * from_bytes);
  const u64 step = fixes ? kFixBlockBytes / from_bytes : count;
  u8 fixed[kFixBlockBytes];
  for (u64 done = 0; done < count; done += step) {
    const u64 part = std::min(step, count - done);
    const u8* source = from_data + done * from_bytes;
    if (fixes) fix(*this, fixed, source, part * from_bytes);
    if (!kernels().cast(to, to_data + done * to_bytes, from, fixes ? fixed : source, part)) {
      throw ValueFault{ValueFault::kOverflow, tag};
    }
  }
}

}  // namespace lazyload
