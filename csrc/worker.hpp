// Moves one chunk at a time: reads it, checksums it and hands it to a sink.
#pragma once

#include "gpu_reader.hpp"
#include "remote/request_batch.hpp"
#include "repacker.hpp"

namespace lazyload {

constexpr size_t kMaxQueueDepth = 128;

enum class Io { kAuto, kMmap, kPread, kDirect };

struct Settings {
  Io io = Io::kAuto;
  int workers = 1;  // to start with
  u64 buffer_bytes = 32 * MiB;
  bool is_network = false;
  bool is_shared = false;  // other processes of this host want the same bytes

  // Each holds up to a MiB in its socket.
  size_t max_requests() const { return std::clamp<u64>(buffer_bytes / MiB, 1, kMaxQueueDepth); }
  Gaps gaps() const { return is_network ? kNetworkGaps : kDiskGaps; }
};

// How many workers a run has, and what each takes.
struct Staffing {
  size_t most;
  size_t least = 1;
  bool stages = true;              // see Sink::stages
  bool is_bound_by_reads = false;  // and not by writing a file, or by quantizing
};

// What the workers of one run share.
struct RunState {
  AddressSpace& sources;
  CrcAccumulator& crcs;
  Ring& ring;
  Sink& sink;
  const Settings settings;
  const Staffing staffing;
  const CallingThread::Callback poll;
  SplitElements split_elements{};
  std::atomic<u64> moved_bytes{0};
  std::atomic<u64> finished_chunks{0};
  std::atomic<u64> waiting_workers{0};  // for bytes that are not known to be cached
  std::atomic<bool> is_cold{false};     // some were read past the cache
  std::atomic<bool> cancelled{false};
  std::atomic<bool> held{false};
  CallingThread calling_thread{cancelled, poll};
};

class Worker {
 public:
  explicit Worker(RunState& run)
      : run_(run),
        channel_(run.sink.open_channel(run.ring, run.staffing.stages)),
        repacker_(run.split_elements),
        fetcher_(run.calling_thread) {}

  // `batch` holds indexes of the chunks, or of the bands.
  void process(const Schedule& schedule, Span batch);
  // `band_bytes` is the memory in which it quantizes, and the same throughout a run.
  void process(const std::vector<Band>& bands, Span batch, u64 band_bytes);
  void drain() { channel_->drain(); }

 private:
  enum class ReadMethod { kWindow, kBuffered, kPrefetched, kDirect };

  void process(const Schedule& schedule, const Chunk& chunk, Channel& into);
  // Tells the fetcher what these chunks read.
  void expect(const Schedule& schedule, Span chunks);
  void from_memory(const Chunk& chunk);
  void from_remote(const Chunk& chunk);
  void from_file(const Chunk& chunk);
  // `room` must outlive the window.
  ReadMethod choose(File& file, Span span, Ring::Lease& room, std::optional<Window>& window) const;
  void from_window(const Chunk& chunk, const Window& window, const File& file);
  // Where the chunk's first byte belongs, in a slot that is this worker's until `end_chunk`.
  u8* slot_for(const Chunk& chunk);
  template <typename Read>
  void from_slot(const Chunk& chunk, Read read);
  // Where the chunk's bytes go, if they go to host memory whole and as they are.
  u8* landing(const Chunk& chunk) const;
  void landed(const Chunk& chunk, const u8* place);
  // `data` holds the byte at the chunk's first address.
  void deliver(Span chunk, const u8* data);
  bool is_pinned_only() const { return into_ == channel_.get() && run_.sink.needs_slots(); }

  RunState& run_;
  std::unique_ptr<Channel> channel_, band_channel_;
  Channel* into_ = nullptr;
  Repacker repacker_;
  Fetcher fetcher_;
  GpuReader gpu_reader_;
  Task task_;
  BandMemory band_;
};

}  // namespace lazyload
