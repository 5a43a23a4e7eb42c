// A strided copy of bytes, and the parts of it that fall inside one range of the source.
#pragma once

#include "transform.hpp"

namespace lazyload {

// `count` runs of `run` bytes each: what a sink is asked to move.
struct Rows {
  u64 from;
  u64 to;
  u64 run;
  u64 count = 1;
  u64 from_stride = 0;
  u64 to_stride = 0;
  u64 lead = 0;  // of the element at `to`, the source bytes that come before `from`
};

// Several planes of single elements, which are neighbours in the destination: a transposition.
struct Tile {
  Rows rows;
  u64 planes;
  u64 plane_stride;  // in the source
};

struct Axis {
  u64 count;
  u64 from_stride;
  u64 to_stride;
  u64 inner_bytes;  // the source bytes that one index of this axis spans
};

struct Copy {
  u64 from;
  u64 to;
  u64 run;
  std::vector<Axis> axes;  // widest source stride first
  Transform transform;     // `run` is in the source's bytes

  // Puts the axes in order, and checks that it stays inside its source and its destination.
  void normalize(u64 source_bytes, Span destination);

  Span source() const;
  u64 nbytes() const;
  // The same source with gaps of up to `gap` bytes filled in. Its destination means nothing.
  Copy without_gaps(u64 gap) const;
  bool is_transposition() const;

  // Calls `emit(Rows)` or `emit(Tile)` for all bytes whose source lies in `clip`.
  template <typename Emit>
  void visit(Span clip, Emit&& emit) const {
    if (!source().clip(clip).empty()) visit(0, from, to, clip, emit);
  }

 private:
  // Keeps each call of a sink short, so that a cancelled run stops soon.
  static constexpr u64 kMaxBytesPerEmit = 4 * MiB;

  template <typename Emit>
  void visit(size_t level, u64 base_from, u64 base_to, Span clip, Emit& emit) const {
    if (level == axes.size()) {
      const Span part = Span{base_from, base_from + run}.clip(clip);
      const u64 skipped = part.begin - base_from, to_at = base_to + transform.scaled(skipped);
      emit(Rows{part.begin, to_at, part.size(), 1, 0, 0, skipped % transform.from_bytes});
      return;
    }
    const Axis& axis = axes[level];
    // How many of the points `start + i * stride` lie below `limit`.
    const auto below = [&axis](u64 start, u64 limit) {
      if (start >= limit) return u64{0};
      if (axis.from_stride == 0) return axis.count;
      return std::min(axis.count, (limit - start - 1) / axis.from_stride + 1);
    };
    const u64 last_byte = base_from + axis.inner_bytes - 1;
    const u64 end = below(base_from, clip.end);
    const bool is_tiled = level + 2 == axes.size() && is_transposition();
    const u64 whole_end = level + 1 == axes.size() || is_tiled ? below(last_byte, clip.end) : 0;
    for (u64 index = below(last_byte, clip.begin); index < end;) {
      const u64 row_from = base_from + index * axis.from_stride;
      const u64 row_to = base_to + index * axis.to_stride;
      if (index < whole_end && row_from >= clip.begin) {
        const Axis& inner = axes.back();
        const u64 index_bytes = is_tiled ? run * inner.count : run;
        const u64 count = std::min(whole_end - index, kMaxBytesPerEmit / index_bytes + 1);
        Rows rows{row_from, row_to, run, inner.count, inner.from_stride, inner.to_stride};
        if (!is_tiled) rows.count = count;
        is_tiled ? emit(Tile{rows, count, axis.from_stride}) : emit(rows);
        index += count;
      } else {
        visit(level + 1, row_from, row_to, clip, emit);
        ++index;
      }
    }
  }
};

// For `Copy::visit`, where a tile is no different from its rows.
template <typename Function>
auto by_rows(Function function) {
  return [function](const auto& part) {
    if constexpr (std::is_same_v<std::decay_t<decltype(part)>, Tile>) {
      Rows rows = part.rows;
      for (u64 n = 0; n < part.planes; ++n, rows.from += part.plane_stride) function(rows);
    } else {
      function(part);
    }
  };
}

// Decodes copies and checks every range. Each descriptor is the 64-bit fields
//   from, destination, destination_bytes, offset, run, n, n x (count, from_stride, to_stride)
// where n's higher bits are a Transform, and must stay inside [0, source_bytes) and its
// destination. Empty copies are dropped.
std::vector<Copy> decode_copies(const std::vector<u64>& descriptors, u64 source_bytes);

}  // namespace lazyload
