#include "repacker.hpp"

#include <cstring>

#include "kernels/strided.hpp"

namespace lazyload {
namespace {

constexpr u64 kScratchBytes = 32 * KiB;
constexpr u64 kMaxTileRunBytes = 512;
// Shorter rows are gathered first, since a kernel is not worth calling for each.
constexpr u64 kMinKernelRunBytes = 256;

}  // namespace

bool SplitElements::join(const Copy& copy, const Rows& part, const u8* from, u8* element) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = pending_.try_emplace({&copy, part.from - part.lead, part.to}).first;
  Pending& pending = found->second;
  std::memcpy(pending.bytes + part.lead, from, part.run);
  pending.present |= ((1u << part.run) - 1) << part.lead;
  if (pending.present + 1 != 1u << copy.transform.from_bytes) return false;
  std::memcpy(element, pending.bytes, copy.transform.from_bytes);
  pending_.erase(found);
  return true;
}

void Repacker::put(Channel& channel, const Copy& copy, const u8* from, Rows rows) {
  const Transform& transform = copy.transform;
  if (transform.is_plain()) {
    const bool gathers = rows.count > 1 && rows.to_stride == rows.run && channel.gathers(rows.run);
    return gathers ? put_whole(channel, transform, from, rows) : channel.put(from, rows);
  }
  if (rows.lead) {
    const u64 head = std::min(rows.run, transform.from_bytes - rows.lead);
    put_part(channel, copy, from, {rows.from, rows.to, head, 1, 0, 0, rows.lead});
    from += head;
    rows = {rows.from + head, rows.to + transform.to_bytes, rows.run - head};
  }
  if (const u64 tail = rows.run % transform.from_bytes) {
    rows.run -= tail;
    const Rows part{rows.from + rows.run, rows.to + transform.scaled(rows.run), tail};
    put_part(channel, copy, from + rows.run, part);
  }
  if (rows.run) put_whole(channel, transform, from, rows);
}

void Repacker::put(Channel& channel, const Copy& copy, const u8* from, const Tile& tile) {
  const Rows& rows = tile.rows;
  transposed_.resize(kScratchBytes);
  for (u64 plane = 0; plane < tile.planes;) {
    const u64 planes = std::min(tile.planes - plane, kMaxTileRunBytes / rows.run);
    const u64 run = planes * rows.run, step = round_down(kScratchBytes / run, 32);
    for (u64 row = 0; row < rows.count; row += step) {
      const u64 count = std::min(step, rows.count - row);
      transpose(transposed_.data(), from + plane * tile.plane_stride + row * rows.from_stride,
                rows.run, planes, tile.plane_stride, count, rows.from_stride);
      const u64 to = rows.to + row * rows.to_stride + copy.transform.scaled(plane * rows.run);
      const Rows turned{0, to, run, count, run, rows.to_stride};
      if (copy.transform.is_plain() && !channel.gathers(0)) {
        channel.put(transposed_.data(), turned);
      } else {
        put_whole(channel, copy.transform, transposed_.data(), turned);
      }
    }
    plane += planes;
  }
}

void Repacker::put_part(Channel& channel, const Copy& copy, const u8* from, const Rows& part) {
  u8 element[Transform::kMaxElementBytes];
  if (split_elements_.join(copy, part, from, element)) {
    put_whole(channel, copy.transform, element, {0, part.to, copy.transform.from_bytes});
  }
}

void Repacker::put_whole(Channel& channel, const Transform& transform, const u8* from,
                         const Rows& rows) {
  if (rows.count == 1 && channel.put_transformed(transform, from, rows)) return;
  const u64 width = rows.run / transform.from_bytes;
  const bool is_spaced = rows.count > 1 && rows.from_stride != rows.run;
  const bool gathers = is_spaced && rows.run < kMinKernelRunBytes;
  u64 capacity = channel.stage_bytes() / transform.to_bytes;  // in elements, as is `width`
  if (gathers) {
    gathered_.resize(kScratchBytes);
    capacity = std::min(capacity, kScratchBytes / transform.from_bytes);
  }
  const u64 row_step = std::max<u64>(capacity / width, 1);
  for (u64 row = 0; row < rows.count; row += row_step) {
    const u64 count = std::min(row_step, rows.count - row);
    for (u64 column = 0; column < width; column += capacity) {
      const u64 columns = std::min(capacity, width - column), run = columns * transform.to_bytes;
      const u8* source = from + row * rows.from_stride + column * transform.from_bytes;
      u8* staged = channel.stage(count * run);
      if (gathers) {
        move_rows(gathered_.data(), rows.run, source, rows.from_stride, rows.run, count);
        transform.apply(staged, gathered_.data(), count * columns);
      } else if (is_spaced) {
        for (u64 n = 0; n < count; ++n) {
          transform.apply(staged + n * run, source + n * rows.from_stride, columns);
        }
      } else {
        transform.apply(staged, source, count * columns);
      }
      const u64 to = rows.to + row * rows.to_stride + column * transform.to_bytes;
      channel.put(staged, rows.to_stride == run ? Rows{0, to, count * run}
                                                : Rows{0, to, run, count, run, rows.to_stride});
    }
  }
}

}  // namespace lazyload
