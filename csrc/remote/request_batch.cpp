#include "remote/request_batch.hpp"

namespace lazyload {
namespace {

constexpr u64 kMinRequestBytes = 1 * MiB, kMaxRequestBytes = 16 * MiB;

// `joins(a, b)` says whether b may follow a in one batch.
template <typename Item, typename Size, typename Joins>
std::vector<Span> cut(const std::vector<Item>& items, size_t depth, Size size, Joins joins) {
  u64 left_bytes = 0;
  for (const Item& item : items) left_bytes += size(item);
  std::vector<Span> batches;
  u64 room_bytes = 0;
  for (size_t n = 0; n < items.size(); ++n) {
    if (room_bytes == 0 || !joins(items[n - 1], items[n])) {
      batches.push_back({n, n});
      room_bytes = std::clamp<u64>(left_bytes / depth, kMinRequestBytes, kMaxRequestBytes);
    }
    ++batches.back().end;
    room_bytes -= std::min(room_bytes, size(items[n]));
    left_bytes -= size(items[n]);
  }
  return batches;
}

}  // namespace

std::vector<Span> cut_into_batches(const std::vector<Chunk>& chunks, size_t depth) {
  return cut(
      chunks, depth, [](const Chunk& chunk) { return chunk.span.size(); },
      [](const Chunk& a, const Chunk& b) {
        return a.segment == b.segment && a.segment->remote && a.span.end == b.span.begin;
      });
}

std::vector<Span> cut_into_batches(const std::vector<Band>& bands, size_t depth) {
  return cut(
      bands, depth,
      [](const Band& band) {
        return band.rows.size() * band.matrix->columns * float_bytes(band.matrix->type);
      },
      [](const Band& a, const Band& b) { return a.matrix == b.matrix; });
}

size_t panels_per_row(const Matrix& matrix) {
  return std::count_if(matrix.panels.begin(), matrix.panels.end(),
                       [](const Panel& panel) { return panel.rows.begin == 0; });
}

bool is_transposed(const Matrix& matrix) {
  return std::any_of(matrix.panels.begin(), matrix.panels.end(), [](const Panel& panel) {
    return panel.rows.size() > 1 && panel.columns.size() > 1 &&
           panel.column_stride > panel.row_stride;
  });
}

void Fetcher::expect(std::vector<Span> spans) {
  downloads_.clear();
  expected_ = std::move(spans);
}

void Fetcher::read(const Segment& segment, Span part, u8* to) {
  auto nearest = downloads_.end();
  for (auto each = downloads_.begin(); each != downloads_.end(); ++each) {
    const Span rest = each->rest();
    if (&each->remote() == segment.remote.get() && rest.begin <= part.begin &&
        part.end <= rest.end && part.begin - rest.begin <= kNetworkGaps.between_rows &&
        (nearest == downloads_.end() || rest.begin > nearest->rest().begin)) {
      nearest = each;
    }
  }
  if (nearest == downloads_.end()) {
    Span span = part;
    for (const Span addresses : expected_) {
      const Span inside = addresses.clip(segment.addresses());
      if (inside.empty() || segment.in_file(inside).begin > part.begin) continue;
      span.end = std::max(span.end, segment.in_file(inside).end);
    }
    if (downloads_.size() > expected_.size()) downloads_.pop_front();
    nearest = downloads_.emplace(downloads_.end(), *segment.remote, span, calling_thread_);
  }
  nearest->read(part, to);
  if (nearest->rest().empty()) downloads_.erase(nearest);
}

}  // namespace lazyload
