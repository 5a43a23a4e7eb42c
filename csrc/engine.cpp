#include "engine.hpp"

#include <utility>

namespace lazyload {
namespace {

constexpr std::chrono::milliseconds kProgressInterval{50}, kDepthInterval{3};
// Less work than this is done sooner than threads are started.
constexpr u64 kMinThreadedBytes = 512 * KiB;
// For a GPU, each thread also calls the driver to set itself up. Both count source and destination.
constexpr u64 kMinThreadedGpuBytes = 8 * MiB;
// An engine that rests between runs would pin its ring for each, which costs more than this gains.
constexpr u64 kMinRepinnedBytes = 64 * MiB;
// A read that lands in host memory needs no slot, so there may be more of those.
constexpr size_t kLandingsPerSlot = 4;
// A request goes on across slots, so they can be small enough to stay in the cache.
constexpr u64 kRemoteSlotBytes = 256 * KiB;
constexpr u64 kMaxBandBytes = 256 * MiB;

Span destination_of(const Copy& copy) {
  u64 end = copy.to + copy.transform.scaled(copy.run);
  for (const Axis& axis : copy.axes) end += (axis.count - 1) * axis.to_stride;
  return {copy.to, end};
}

// Local reads gain nothing from their neighbours.
template <typename Item>
std::vector<Span> batches_of(const std::vector<Item>& items, size_t depth,
                             const AddressSpace& sources) {
  if (sources.has_remote()) return cut_into_batches(items, depth);
  std::vector<Span> batches;
  for (size_t n = 0; n < items.size(); ++n) batches.push_back({n, n + 1});
  return batches;
}

// A disk leaves some of the buffer for what a run holds besides. Requests wait in their sockets.
u64 ring_bytes(const Settings& settings, bool has_remote) {
  if (has_remote) return settings.buffer_bytes / 2;
  return settings.buffer_bytes - (settings.is_network ? 0 : settings.buffer_bytes / 8);
}

}  // namespace

Engine::Engine(std::vector<Segment> segments, std::vector<Span> records, Settings settings)
    : settings_(settings),
      sources_(std::move(segments)),
      crcs_(std::move(records)),
      ring_(settings.workers, ring_bytes(settings, sources_.has_remote()),
            sources_.has_remote() ? kRemoteSlotBytes
            : settings.is_network ? 1 * MiB
                                  : 2 * MiB),
      depth_(ring_.workers(), settings.is_network) {}

std::vector<Checksum> Engine::run(const std::vector<u64>& copies, std::vector<Span> to_checksum,
                                  Sink& sink, const ProgressCallback& progress) {
  check_process();
  const Schedule schedule(decode_copies(copies, sources_.nbytes()), std::move(to_checksum),
                          sources_, crcs_, ring_.slot_bytes(), settings_.gaps(),
                          sink.needs_slots());
  const std::vector<Chunk>& chunks = schedule.chunks();
  if (chunks.empty()) return {};

  u64 work_bytes = 0;
  std::vector<Span> large;
  bool stages = false;
  for (const Copy& copy : schedule.copies()) {
    work_bytes = std::max(work_bytes, copy.nbytes());
    stages = stages || sink.stages(copy);
    if (destination_of(copy).size() >= kHugePage) large.push_back(destination_of(copy));
  }
  for (const Chunk& chunk : chunks) work_bytes += std::min(chunk.span.size(), ring_.slot_bytes());
  ring_.allow_pinning(!has_rested_ || work_bytes >= kMinRepinnedBytes);
  sink.prepare(ring_, large);

  const bool is_small =
      settings_.is_network
          ? work_bytes < kMinThreadedBytes && chunks.size() == 1
          : work_bytes < (sink.needs_slots() ? kMinThreadedGpuBytes : kMinThreadedBytes);
  Staffing staffing{ring_.slots() / 2, 1, stages};
  if (sink.is_memory()) {
    const bool lands = settings_.is_network && !settings_.is_shared;
    staffing.most = ring_.slots() * (lands ? kLandingsPerSlot : 1);
  } else if (sink.needs_slots() &&
             !stages) {  // half of them read while the others' slots are copied
    staffing = {ring_.slots(), 2 * ring_.workers(), false};
  }
  staffing.is_bound_by_reads = !settings_.is_network && (sink.is_memory() || sink.needs_slots());
  if (sources_.has_remote()) staffing.most = std::min(staffing.most, settings_.max_requests());
  const std::vector<Span> batches = batches_of(chunks, staffing.most, sources_);
  execute(
      sink, batches.size(), [&](Worker& worker, size_t n) { worker.process(schedule, batches[n]); },
      [&](size_t n) { return is_small || chunks[batches[n].begin].segment->produce; }, staffing,
      progress);
  return crcs_.take_completed();
}

std::vector<Checksum> Engine::quantize(const std::vector<u64>& descriptors, Sink& sink,
                                       const ProgressCallback& progress) {
  check_process();
  const u64 band_bytes = std::min(ring_.slot_bytes(), 1 * MiB);
  const u64 large_bytes = std::min(settings_.buffer_bytes / 2, kMaxBandBytes);
  std::vector<Matrix> matrices, tall, refetched;
  u64 tall_bytes = band_bytes;
  std::vector<Span> destinations;
  // Each worker holds a slot or a window, a band, and a stage of half a slot.
  const u64 worker_bytes = 3 * ring_.slot_bytes() / 2 + band_bytes;
  size_t limit = std::clamp<u64>(settings_.buffer_bytes / worker_bytes, 1, ring_.slots() / 2);
  for (Matrix& matrix : decode_matrices(descriptors)) {
    const u64 nbytes = matrix.values_to ? matrix.code_bytes(matrix.rows) : 0;
    destinations.push_back({matrix.values_to, matrix.values_to + nbytes});
    const size_t requests = settings_.max_requests(), per_row = panels_per_row(matrix);
    if (sources_.has_remote()) {
      limit = std::min(limit, per_row && per_row <= requests ? requests / per_row : requests);
    }
    const bool is_tall = matrix.group_rows > std::max<u64>(band_bytes / matrix.row_bytes(), 1);
    if (is_tall) tall_bytes = std::max(tall_bytes, matrix.group_rows * matrix.row_bytes());
    (sources_.has_remote() && is_transposed(matrix) ? refetched
     : is_tall                                      ? tall
                                                    : matrices)
        .push_back(std::move(matrix));
  }
  ring_.allow_pinning(true);
  sink.prepare(ring_, destinations);
  quantize(matrices, band_bytes, limit, sink, progress);
  // Rows that share scales are read once if they are held together, by fewer workers.
  tall_bytes = std::min(tall_bytes, large_bytes);
  const u64 fitting = large_bytes / tall_bytes,
            holders = fitting < 4 ? std::min<u64>(fitting, 2) : fitting / 2;
  quantize(tall, tall_bytes, std::min<size_t>(limit, holders), sink, progress);
  // No page cache keeps what one band has fetched for the next, so these get few, large bands.
  quantize(refetched, large_bytes, std::min<size_t>(limit, 2), sink, progress);
  return crcs_.take_completed();
}

void Engine::quantize(const std::vector<Matrix>& matrices, u64 band_bytes, size_t limit, Sink& sink,
                      const ProgressCallback& progress) {
  if (matrices.empty()) return;
  const std::vector<Band> bands = cut_into_bands(matrices, band_bytes);
  const std::vector<Span> batches = batches_of(bands, limit, sources_);
  std::vector<bool> is_produced;
  for (const Matrix& matrix : matrices) {
    is_produced.push_back(std::any_of(
        matrix.panels.begin(), matrix.panels.end(),
        [&](const Panel& p) { return static_cast<bool>(sources_.segment_at(p.from).produce); }));
  }
  execute(
      sink, batches.size(),
      [&](Worker& worker, size_t n) { worker.process(bands, batches[n], band_bytes); },
      [&](size_t n) -> bool {
        return is_produced[bands[batches[n].begin].matrix - matrices.data()];
      },
      {limit}, progress);
}

void Engine::execute(Sink& sink, size_t jobs, const Job& job,
                     const std::function<bool(size_t)>& is_inline, Staffing staffing,
                     const ProgressCallback& progress) {
  std::vector<size_t> inline_jobs, pooled_jobs;
  for (size_t n = 0; n < jobs; ++n) (is_inline(n) ? inline_jobs : pooled_jobs).push_back(n);
  const size_t limit = std::min(staffing.most, kMaxQueueDepth);

  const SigbusGuard guard;
  RunState run{
      sources_, crcs_, ring_, sink, settings_, staffing, [&progress] { progress(0, false); }};
  u64 reported_chunks = 0;
  const auto report = [&] {
    const u64 before = std::exchange(reported_chunks, run.finished_chunks);
    run.held = progress(run.moved_bytes.exchange(0), reported_chunks != before);
  };
  if (!pooled_jobs.empty()) {
    const Job pooled_job = [&](Worker& worker, size_t n) { job(worker, pooled_jobs[n]); };
    ThreadPool threads(run, pooled_jobs.size(), pooled_job);
    auto reported = QueueDepth::Clock::now();
    depth_.restart(reported);
    while (true) {
      // A disk is given all the buffer at once: the rise would take as long as a small load.
      if (run.is_cold && staffing.is_bound_by_reads) depth_.raise_to(ring_.slots());
      threads.grow(std::min(std::max(depth_.get(), staffing.least), limit));
      const bool may_deepen = depth_.get() < limit;
      if (threads.wait(may_deepen || sources_.has_remote() ? kDepthInterval : kProgressInterval))
        break;
      run.calling_thread.run_pending();
      const auto now = QueueDepth::Clock::now();
      depth_.observe(now, run.finished_chunks, run.waiting_workers, limit);
      if (now - reported < kProgressInterval) continue;
      report();
      reported = now;
    }
    report();
  }
  if (!inline_jobs.empty()) {
    Worker worker(run);
    for (const size_t n : inline_jobs) {
      job(worker, n);
      report();
    }
    worker.drain();
  }
}

void Engine::check_process() const {
  if (ring_.inherited()) throw std::runtime_error("a load can't be continued in a forked child");
}

}  // namespace lazyload
