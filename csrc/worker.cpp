#include "worker.hpp"

#include <cerrno>
#include <cstring>

#include "kernels/crc.hpp"

namespace lazyload {
namespace {

// Below this, asking whether a chunk is cached costs more than the answer saves.
constexpr u64 kMinProbeBytes = 128 * KiB;
// A transform follows the checksum at this distance, so that it finds its bytes in the cache.
constexpr u64 kTransformStepBytes = 16 * KiB;

class Waiting {
 public:
  Waiting(RunState& run, bool waits) : run_(run), count_(waits) { run_.waiting_workers += count_; }
  ~Waiting() { run_.waiting_workers -= count_; }

 private:
  RunState& run_;
  u64 count_;
};

// Checksums a chunk's pieces from front to back.
class ChunkCrc {
 public:
  ChunkCrc(CrcAccumulator& crcs, const std::vector<CrcPiece>& pieces, Span chunk, const u8* data)
      : crcs_(crcs), piece_(pieces.begin()), end_(pieces.end()), chunk_(chunk), data_(data) {}

  const u8* at(u64 address) const { return data_ + (address - chunk_.begin); }

  void advance_to(u64 address) {
    if (address < done_to_) return;
    for (; piece_ != end_; ++piece_, crc_ = 0) {
      const Span part = piece_->span.clip({done_to_, address});
      if (!part.empty()) crc_ = crc32(crc_, at(part.begin), part.size());
      if (piece_->span.end > address) break;
      crcs_.add(*piece_, crc_);
    }
    done_to_ = address;
  }

  // A run that lies ahead, inside one piece, is checksummed while it is copied.
  void put(Channel& channel, const Rows& run) {
    advance_to(run.from);
    if (done_to_ != run.from || piece_ == end_ || piece_->span.begin > run.from ||
        piece_->span.end < run.from + run.run) {
      return channel.put(at(run.from), run);
    }
    crc_ = channel.put_with_crc(crc_, at(run.from), run);
    done_to_ += run.run;
  }

 private:
  CrcAccumulator& crcs_;
  std::vector<CrcPiece>::const_iterator piece_, end_;
  Span chunk_;
  const u8* data_;
  u64 done_to_ = 0;
  u32 crc_ = 0;
};

}  // namespace

void Worker::process(const Schedule& schedule, Span batch) {
  expect(schedule, batch);
  for (u64 n = batch.begin; n < batch.end; ++n) process(schedule, schedule.chunks()[n], *channel_);
}

void Worker::expect(const Schedule& schedule, Span chunks) {
  if (!run_.sources.has_remote()) return;
  std::vector<Span> reads;
  for (u64 n = chunks.begin; n < chunks.end; ++n) {
    const Chunk& chunk = schedule.chunks()[n];
    const bool follows = n > chunks.begin && schedule.chunks()[n - 1].span.end == chunk.span.begin;
    schedule.describe(chunk, task_);
    for (const Span part : task_.reads) {
      if (follows && !reads.empty() && part.begin <= reads.back().end + kNetworkGaps.between_rows) {
        reads.back().end = part.end;
      } else {
        reads.push_back(part);
      }
    }
  }
  fetcher_.expect(std::move(reads));
}

void Worker::process(const Schedule& schedule, const Chunk& chunk, Channel& into) {
  if (run_.cancelled) throw Cancelled{};
  schedule.describe(chunk, task_);
  into_ = &into;
  if (chunk.segment->produce) {
    from_slot(chunk, chunk.segment->produce);
  } else if (chunk.segment->memory) {
    from_memory(chunk);
  } else if (!task_.reads.empty()) {
    chunk.segment->remote ? from_remote(chunk) : from_file(chunk);
  }
  ++run_.finished_chunks;
}

void Worker::process(const std::vector<Band>& bands, Span batch, u64 band_bytes) {
  if (!band_) {
    band_ = map_band(band_bytes);
    band_channel_ = HostSink(true).open_channel(run_.ring);
  }
  const Matrix& matrix = *bands[batch.begin].matrix;
  const auto copies_of = [&](Span rows, Span columns) {
    return matrix.copies(rows, columns, band_.get(), run_.sources.nbytes());
  };
  // Then each panel is read once, from front to back, and its request can go on across bands.
  const bool is_streamed = run_.sources.has_remote() && !is_transposed(matrix) &&
                           matrix.columns * float_bytes(matrix.type) <= band_bytes &&
                           panels_per_row(matrix) <= run_.settings.max_requests();
  if (is_streamed) {
    const Span rows{bands[batch.begin].rows.begin, bands[batch.end - 1].rows.end};
    std::vector<Span> reads;
    for (const Copy& copy : copies_of(rows, {0, matrix.columns})) {
      if (copy.without_gaps(kNetworkGaps.between_rows).axes.empty()) reads.push_back(copy.source());
    }
    coalesce(reads, 0);
    fetcher_.expect(std::move(reads));
  }
  const auto gather = [&](Span rows, Span columns) {
    const Schedule schedule(copies_of(rows, columns), {}, run_.sources, run_.crcs,
                            run_.ring.slot_bytes(), run_.settings.gaps());
    if (!is_streamed) expect(schedule, {0, schedule.chunks().size()});
    for (const Chunk& chunk : schedule.chunks()) process(schedule, chunk, *band_channel_);
    return band_.get();
  };
  for (u64 n = batch.begin; n < batch.end; ++n) {
    quantize_band(bands[n], band_bytes, gather, *channel_);
    channel_->end_chunk();
  }
}

Worker::ReadMethod Worker::choose(File& file, Span span, Ring::Lease& room,
                                  std::optional<Window>& window) const {
  const Settings& settings = run_.settings;
  const ReadMethod buffered = settings.is_network ? ReadMethod::kPrefetched : ReadMethod::kBuffered;
  if (settings.io == Io::kPread) return buffered;
  if (settings.io == Io::kDirect) return ReadMethod::kDirect;
  if (settings.io == Io::kAuto && (task_.is_sparse || span.size() < kMinProbeBytes)) {
    // Read-ahead serves the small reads that may follow.
    return span.size() < kMinProbeBytes ? ReadMethod::kBuffered : buffered;
  }
  window.emplace(file.fd(), span);
  const bool insists = settings.io == Io::kMmap;
  const Cached cached = insists ? Cached::kYes : file.is_cached(span, *window);
  // Where the bytes must pass through a slot anyway, pread saves the mapping's page faults.
  if (cached == Cached::kYes && window->mapped() && (insists || !is_pinned_only())) {
    room = run_.ring.lease_window(run_.staffing.most);
    if (room) return ReadMethod::kWindow;
  }
  window.reset();
  if (cached == Cached::kYes) return insists ? buffered : ReadMethod::kBuffered;
  return cached == Cached::kUnknown || settings.is_shared ? ReadMethod::kPrefetched
                                                          : ReadMethod::kDirect;
}

void Worker::from_memory(const Chunk& chunk) {
  const Segment& segment = *chunk.segment;
  if (segment.is_host_memory()) {
    const u8* first = reinterpret_cast<const u8*>(segment.memory->pointer);
    if (chunk.is_in_place) return deliver(chunk.span, first + segment.in_file(chunk.span).begin);
    from_slot(chunk, [&](Span part, u8* to) { std::memcpy(to, first + part.begin, part.size()); });
  } else if (!task_.reads.empty()) {
    u8* data = slot_for(chunk);
    run_.ring.pin(segment.memory->device, data);
    gpu_reader_.read(chunk, task_.reads, data);
    deliver(chunk.span, data);
    channel_->end_chunk();
  }
}

void Worker::from_remote(const Chunk& chunk) {
  const auto read = [&](Span part, u8* to) {
    const Waiting waiting(run_, true);
    fetcher_.read(*chunk.segment, part, to);
  };
  u8* const place = landing(chunk);
  if (!place) return from_slot(chunk, read);
  read(chunk.segment->in_file(chunk.span), place);
  landed(chunk, place);
}

void Worker::landed(const Chunk& chunk, const u8* place) {
  ChunkCrc(run_.crcs, task_.pieces, chunk.span, place).advance_to(chunk.span.end);
  run_.moved_bytes += chunk.span.size();
}

void Worker::from_file(const Chunk& chunk) {
  const bool is_network = run_.settings.is_network;
  std::optional<Waiting> opening(std::in_place, run_, is_network);
  const std::shared_ptr<File> file = run_.sources.open(*chunk.segment);
  opening.reset();
  const Span span = chunk.segment->in_file(chunk.span);
  Ring::Lease room;
  std::optional<Window> window;
  const ReadMethod method = choose(*file, span, room, window);
  if (method == ReadMethod::kWindow) return from_window(chunk, *window, *file);

  const auto read = [&](Span part, u8* to, bool is_slot) {
    const Waiting waiting(run_, is_network || method != ReadMethod::kBuffered);
    if (method == ReadMethod::kDirect) {
      if (!is_slot) return file->read_direct_unaligned(part, to);
      if (file->read_direct(part, to)) return true;
    }
    if (method != ReadMethod::kBuffered) file->prefetch(part);
    file->read(part, to);
    return true;
  };
  if (method == ReadMethod::kDirect) run_.is_cold = true;
  // A disk wants aligned blocks. Landing those in small pages and shifting them into place takes
  // half as long again as a slot's huge page and a copy.
  u8* const place = is_network ? landing(chunk) : nullptr;
  if (place && read(span, place, false)) {
    landed(chunk, place);
  } else {
    from_slot(chunk, [&](Span part, u8* to) { read(part, to, true); });
  }
  file->check_unchanged();
}

u8* Worker::landing(const Chunk& chunk) const {
  if (task_.copies.size() != 1 || (into_ == channel_.get() && !run_.sink.is_memory()))
    return nullptr;
  const Copy& copy = *task_.copies[0];
  const bool is_whole = copy.axes.empty() && copy.transform.is_plain() &&
                        copy.source().clip(chunk.span).size() == chunk.span.size();
  return is_whole ? reinterpret_cast<u8*>(copy.to + (chunk.span.begin - copy.from)) : nullptr;
}

void Worker::from_window(const Chunk& chunk, const Window& window, const File& file) {
  if (is_pinned_only()) {
    const u64 first = chunk.segment->in_file(chunk.span).begin;
    from_slot(chunk, [&](Span part, u8* to) {
      std::memcpy(to, window.data() + (part.begin - first), part.size());
    });
  } else {
    deliver(chunk.span, window.data());
  }
  if (window.faulted()) file.fail_to_read(EIO);
  file.check_unchanged();  // a cut inside the last page gives zeros, and no fault
}

u8* Worker::slot_for(const Chunk& chunk) {
  // Bytes keep their file offset modulo the slot size, so direct reads are aligned and fit.
  const u64 lead = chunk.segment->in_file(chunk.span).begin % run_.ring.slot_bytes();
  u8* data = channel_->next_slot() + lead;
  if (run_.cancelled) throw Cancelled{};  // it may have waited long for that
  return data;
}

template <typename Read>
void Worker::from_slot(const Chunk& chunk, Read read) {
  u8* data = slot_for(chunk);
  for (const Span part : task_.reads) {
    read(chunk.segment->in_file(part), data + (part.begin - chunk.span.begin));
  }
  deliver(chunk.span, data);
  channel_->end_chunk();
}

void Worker::deliver(Span chunk, const u8* data) {
  ChunkCrc crc(run_.crcs, task_.pieces, chunk, data);
  for (const Copy* copy : task_.copies) {
    u64 moved_bytes = 0;
    const auto put = [&](const auto& part) {
      if (run_.cancelled) throw Cancelled{};
      if constexpr (std::is_same_v<std::decay_t<decltype(part)>, Tile>) {
        moved_bytes += part.planes * part.rows.count * part.rows.run;
        repacker_.put(*into_, *copy, crc.at(part.rows.from), part);
      } else {
        moved_bytes += part.count * part.run;
        if (copy->axes.empty() && copy->transform.is_plain()) return crc.put(*into_, part);
        repacker_.put(*into_, *copy, crc.at(part.from), part);
      }
    };
    if (copy->axes.empty() && !copy->transform.is_plain()) {
      const u64 step = std::max(kTransformStepBytes, into_->stage_bytes());
      const Span source = copy->source().clip(chunk);
      for (u64 at = source.begin; at < source.end; at += step) {
        const Span part = source.clip({at, at + step});
        crc.advance_to(part.end);
        copy->visit(part, put);
      }
    } else {
      copy->visit(chunk, put);
    }
    run_.moved_bytes += moved_bytes;
  }
  crc.advance_to(chunk.end);
}

}  // namespace lazyload
