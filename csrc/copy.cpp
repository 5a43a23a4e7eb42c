#include "copy.hpp"

namespace lazyload {
namespace {

constexpr u64 kHeaderFields = 6;
constexpr u64 kMaxAxes = 64;

u64 multiply_add(u64 a, u64 b, u64 c) {
  const auto result = static_cast<__uint128_t>(a) * b + c;
  require(result < kMaxAddress, "a copy is too large");
  return static_cast<u64>(result);
}

}  // namespace

Span Copy::source() const {
  if (axes.empty()) return {from, from + run};
  return {from, from + (axes[0].count - 1) * axes[0].from_stride + axes[0].inner_bytes};
}

u64 Copy::nbytes() const {
  u64 total = run;
  for (const Axis& axis : axes) total *= axis.count;
  return total;
}

Copy Copy::without_gaps(u64 gap) const {
  Copy filled = *this;
  filled.transform = {};
  while (!filled.axes.empty() && filled.axes.back().from_stride <= filled.run + gap) {
    filled.run += (filled.axes.back().count - 1) * filled.axes.back().from_stride;
    filled.axes.pop_back();
  }
  return filled;
}

bool Copy::is_transposition() const {
  const bool is_element = transform.is_plain()
                              ? run <= Transform::kMaxElementBytes && (run & (run - 1)) == 0
                              : run == transform.from_bytes;
  return axes.size() >= 2 && is_element && axes[axes.size() - 2].to_stride == transform.scaled(run);
}

void Copy::normalize(u64 source_bytes, Span destination) {
  require(run % transform.from_bytes == 0, "a run ends inside an element");
  if (transform.is_plain()) transform = {};
  axes.erase(std::remove_if(axes.begin(), axes.end(), [](const Axis& a) { return a.count == 1; }),
             axes.end());
  if (axes.size() > 1) {
    std::stable_sort(axes.begin(), axes.end(),
                     [](const Axis& a, const Axis& b) { return a.from_stride > b.from_stride; });
  }
  u64 from_bytes = run, to_bytes = multiply_add(transform.scaled(run), 1, 0),
      written_bytes = to_bytes;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->inner_bytes = from_bytes;
    from_bytes = multiply_add(axis->count - 1, axis->from_stride, from_bytes);
    to_bytes = multiply_add(axis->count - 1, axis->to_stride, to_bytes);
    written_bytes = multiply_add(written_bytes, axis->count, 0);
  }
  require(from + from_bytes <= source_bytes, "a copy reads outside its source");
  require(to + to_bytes <= destination.end && written_bytes <= destination.size(),
          "a copy writes outside its destination");
}

std::vector<Copy> decode_copies(const std::vector<u64>& descriptors, u64 source_bytes) {
  for (const u64 field : descriptors)
    require(field < kMaxAddress, "a copy has a value out of range");
  std::vector<Copy> copies;
  for (size_t at = 0; at < descriptors.size();) {
    require(descriptors.size() - at >= kHeaderFields, "the list of copies is cut off");
    const u64* field = &descriptors[at];
    const u64 axis_count = field[5] & 0xFF;
    Copy copy{field[0], field[1] + field[3], field[4], {}, Transform::decode(field[5])};
    require(axis_count <= kMaxAxes, "a copy has too many axes");
    at += kHeaderFields + 3 * axis_count;
    require(at <= descriptors.size(), "the list of copies is cut off");

    u64 nbytes = copy.run;
    for (const u64* axis = field + kHeaderFields; axis < descriptors.data() + at; axis += 3) {
      nbytes = multiply_add(nbytes, axis[0], 0);
      copy.axes.push_back({axis[0], axis[1], axis[2], 0});
    }
    if (nbytes == 0) continue;
    copy.normalize(source_bytes, {field[1], field[1] + field[2]});
    copies.push_back(std::move(copy));
  }
  return copies;
}

}  // namespace lazyload
