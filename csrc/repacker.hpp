// Casts, gathers and transposes a copy's bytes for their destination, in cache-sized steps.
#pragma once

#include <map>
#include <tuple>

#include "sink.hpp"

namespace lazyload {

// Joins the elements that the end of a chunk, or of a file, cuts in two.
class SplitElements {
 public:
  // Takes a part of the element at `part.to`. True once it is whole, and is then in `element`.
  bool join(const Copy& copy, const Rows& part, const u8* from, u8* element);

 private:
  struct Pending {
    u32 present = 0;  // a bit for each byte
    u8 bytes[Transform::kMaxElementBytes];
  };

  std::mutex mutex_;
  std::map<std::tuple<const Copy*, u64, u64>, Pending> pending_;
};

class Repacker {
 public:
  explicit Repacker(SplitElements& split_elements) : split_elements_(split_elements) {}

  // `from` holds the byte at the first source address.
  void put(Channel& channel, const Copy& copy, const u8* from, Rows rows);
  void put(Channel& channel, const Copy& copy, const u8* from, const Tile& tile);

 private:
  void put_part(Channel& channel, const Copy& copy, const u8* from, const Rows& part);
  void put_whole(Channel& channel, const Transform& transform, const u8* from, const Rows& rows);

  SplitElements& split_elements_;
  std::vector<u8> gathered_, transposed_;
};

}  // namespace lazyload
