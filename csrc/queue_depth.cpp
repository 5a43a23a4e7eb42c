#include "queue_depth.hpp"

namespace lazyload {
namespace {

// A read that takes less is bound by the processor or the device, and not by its round trip.
constexpr double kMinNetworkLatencySeconds = 0.0008, kMinDiskLatencySeconds = 0.002;
constexpr double kMinWindowSeconds = 0.008;
constexpr double kMinGain = 1.15;

}  // namespace

void QueueDepth::observe(Clock::time_point now, u64 chunks, u64 waiting, size_t limit) {
  ++samples_;
  waiting_sum_ += waiting;
  const double seconds = std::chrono::duration<double>(now - since_).count();
  const u64 finished = chunks - chunks_before_;
  // A rate is known only after a few rounds. A network is deepened once without it.
  const bool has_rate = finished >= 2 * depth_, is_blind = is_network_ && !has_risen_;
  if (depth_ >= limit || seconds < kMinWindowSeconds || !(has_rate || is_blind)) return;

  const double rate = static_cast<double>(std::max<u64>(finished, 1)) / seconds;
  const double in_flight = static_cast<double>(waiting_sum_) / static_cast<double>(samples_);
  const bool waits =
      2 * in_flight >= static_cast<double>(depth_) &&
      in_flight / rate >= (is_network_ ? kMinNetworkLatencySeconds : kMinDiskLatencySeconds);
  if (!waits) {
    rate_before_ = 0;
  } else if (rate >= kMinGain * rate_before_) {
    depth_ = std::min(depth_ * (is_network_ ? 4 : 2), limit);
    rate_before_ = has_rate ? rate : 0;
    has_risen_ = true;
  }
  begin_window(now, chunks);
}

void QueueDepth::begin_window(Clock::time_point now, u64 chunks) {
  since_ = now;
  chunks_before_ = chunks;
  samples_ = waiting_sum_ = 0;
}

}  // namespace lazyload
