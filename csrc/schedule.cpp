#include "schedule.hpp"

namespace lazyload {

Schedule::Schedule(std::vector<Copy> copies, std::vector<Span> to_checksum,
                   const AddressSpace& sources, CrcAccumulator& crcs, u64 slot_bytes, Gaps gaps,
                   bool needs_slots)
    : gaps_(gaps), copies_(std::move(copies)) {
  std::stable_sort(copies_.begin(), copies_.end(),
                   [](const Copy& a, const Copy& b) { return a.from < b.from; });
  std::vector<Span> wanted;
  for (const Copy& copy : copies_) {
    reach_.push_back(std::max(reach_.empty() ? 0 : reach_.back(), copy.source().end));
    wanted.push_back(copy.source());
    if (copy.axes.empty() || copy.without_gaps(gaps.between_rows).axes.empty())
      to_checksum.push_back(copy.source());
  }
  for (const Span span : to_checksum)
    require(span.end <= sources.nbytes(), "a range is out of bounds");
  coalesce(to_checksum, 0);
  for (const Span span : to_checksum) crcs.reserve(span, pieces_);
  for (const CrcPiece& piece : pieces_) wanted.push_back(piece.span);
  coalesce(wanted, gaps.between_copies);

  for (Span rest : wanted) {
    while (!rest.empty()) {
      const Segment& segment = sources.segment_at(rest.begin);
      const bool is_in_place = segment.is_host_memory() && !needs_slots;
      const u64 free_bytes = is_in_place ? bytes_in_place(rest.begin, slot_bytes)
                                         : slot_bytes - segment.in_file(rest).begin % slot_bytes;
      const Span span = rest.clip(segment.addresses()).clip({rest.begin, rest.begin + free_bytes});
      chunks_.push_back({span, &segment, is_in_place});
      rest.begin = span.end;
    }
  }
}

size_t Schedule::first_copy_past(u64 address) const {
  return std::upper_bound(reach_.begin(), reach_.end(), address) - reach_.begin();
}

// A thin copy gets wide chunks, so that the work follows its bytes and not those that it skips.
u64 Schedule::bytes_in_place(u64 address, u64 slot_bytes) const {
  const size_t index = first_copy_past(address);
  if (index == copies_.size()) return slot_bytes;
  const Span source = copies_[index].source();
  const u64 spread = std::min(source.size() / copies_[index].nbytes(), kMaxAddress / slot_bytes);
  return std::max(slot_bytes, std::min(spread * slot_bytes, source.end - address));
}

void Schedule::describe(const Chunk& chunk, Task& task) const {
  const Span span = chunk.span;
  task.copies.clear();
  task.pieces.clear();
  task.reads.clear();
  double wanted_bytes = 0;

  size_t index = first_copy_past(span.begin);
  for (; index < copies_.size() && copies_[index].from < span.end; ++index) {
    const Copy& copy = copies_[index];
    const Span source = copy.source();
    if (source.end <= span.begin) continue;
    task.copies.push_back(&copy);
    if (chunk.is_in_place) continue;
    wanted_bytes += 1.0 * source.clip(span).size() * copy.nbytes() / source.size();
    copy.without_gaps(gaps_.between_rows).visit(span, by_rows([&task](const Rows& rows) {
                                                  for (u64 row = 0, at = rows.from;
                                                       row < rows.count;
                                                       ++row, at += rows.from_stride) {
                                                    task.reads.push_back({at, at + rows.run});
                                                  }
                                                }));
  }

  auto piece = std::partition_point(pieces_.begin(), pieces_.end(),
                                    [span](const CrcPiece& c) { return c.span.end <= span.begin; });
  for (; piece != pieces_.end() && piece->span.begin < span.end; ++piece) {
    task.pieces.push_back({piece->span.clip(span), piece->record});
    task.reads.push_back(task.pieces.back().span);
    if (task.copies.empty()) wanted_bytes += task.reads.back().size();
  }
  coalesce(task.reads, gaps_.between_rows);
  task.is_sparse = task.reads.size() > 1 || 2 * wanted_bytes < span.size();
}

}  // namespace lazyload
