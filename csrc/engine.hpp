// Runs lists of copies on worker threads, which live no longer than one run.
#pragma once

#include "queue_depth.hpp"
#include "thread_pool.hpp"

namespace lazyload {

// Called on the calling thread, many times a second, with the bytes moved since the last call and
// whether any chunk was finished. True holds the workers back until the next call. It cancels the
// run by throwing.
using ProgressCallback = std::function<bool(u64 moved_bytes, bool advanced)>;

// Whether a run returns or throws, nothing is in flight afterwards.
class Engine {
 public:
  // `records` are the ranges of addresses to checksum as they go by.
  Engine(std::vector<Segment> segments, std::vector<Span> records, Settings settings);

  // Carries out the copies (see decode_copies), and reads what is still unchecked inside
  // `to_checksum`.
  std::vector<Checksum> run(const std::vector<u64>& copies, std::vector<Span> to_checksum,
                            Sink& sink, const ProgressCallback& progress);
  // See decode_matrices.
  std::vector<Checksum> quantize(const std::vector<u64>& matrices, Sink& sink,
                                 const ProgressCallback& progress);

  // Closes the files and connections and unpins the ring, until the next run.
  void release() {
    sources_.close_all();
    ring_.unpin();
    has_rested_ = true;
  }
  Ring& ring() { return ring_; }

 private:
  void quantize(const std::vector<Matrix>& matrices, u64 band_bytes, size_t limit, Sink& sink,
                const ProgressCallback& progress);
  // Inline jobs run on the calling thread, and the others on at most `limit` workers.
  void execute(Sink& sink, size_t jobs, const Job& job,
               const std::function<bool(size_t)>& is_inline, Staffing staffing,
               const ProgressCallback& progress);
  void check_process() const;

  Settings settings_;
  AddressSpace sources_;
  CrcAccumulator crcs_;
  Ring ring_;
  QueueDepth depth_;
  bool has_rested_ = false;
};

}  // namespace lazyload
