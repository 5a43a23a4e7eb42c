// How many reads to keep in flight. It rises while they wait, for as long as that raises the rate.
#pragma once

#include <chrono>

#include "span.hpp"

namespace lazyload {

class QueueDepth {
 public:
  using Clock = std::chrono::steady_clock;

  QueueDepth(size_t start, bool is_network) : depth_(start), is_network_(is_network) {}

  size_t get() const { return depth_; }
  void raise_to(size_t depth) { depth_ = std::max(depth_, depth); }
  // A new run counts its chunks from 0.
  void restart(Clock::time_point now) { begin_window(now, 0); }
  // Called every few milliseconds, with the run's finished chunks and the workers that wait now.
  void observe(Clock::time_point now, u64 chunks, u64 waiting, size_t limit);

 private:
  void begin_window(Clock::time_point now, u64 chunks);

  size_t depth_;
  bool is_network_;
  bool has_risen_ = false;
  double rate_before_ = 0;  // in chunks a second, before the last rise; 0 if not known
  Clock::time_point since_;
  u64 chunks_before_ = 0, samples_ = 0, waiting_sum_ = 0;
};

}  // namespace lazyload
