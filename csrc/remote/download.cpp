#include "remote/download.hpp"

#include <cinttypes>
#include <cstdio>

namespace lazyload {
namespace {

constexpr u64 kErrorBodyBytes = 4 * KiB;

}  // namespace

void Download::read(Span part, u8* to) {
  while (rest_.begin < part.end) {
    if (!connection_) {
      rest_.begin = std::max(rest_.begin, part.begin);
      open();
    }
    const bool skips = rest_.begin < part.begin;
    const u64 wanted = std::min(skips ? part.begin : part.end, body_end_) - rest_.begin;
    u8* const place = skips ? nullptr : to + (rest_.begin - part.begin);
    const u64 count = connection_->receive(place, wanted, calling_thread_);
    rest_.begin += count;
    if (count > 0) failures_.clear();
    if (count < wanted) recover();
    if (rest_.begin == body_end_) connection_.reset();
  }
}

void Download::open() {
  while (true) {
    if (failures_.empty()) {
      const std::lock_guard<std::mutex> lock(remote_.mutex);
      route_ = remote_.route;
    }
    connection_ = remote_.pool->lease();
    body_end_ = end_of(connection_->request(route_, rest_, calling_thread_));
    if (body_end_) return;
    recover();
  }
}

u64 Download::end_of(const Reply& reply) const {
  if (reply.header(remote_.validator_header) != remote_.validator) return 0;
  if (reply.headers.count("content-encoding")) return 0;
  const std::string length = reply.header("content-length");
  if (reply.status == 200) {
    return rest_.begin == 0 && length == std::to_string(remote_.nbytes) ? remote_.nbytes : 0;
  }
  u64 first, last, total;
  const bool is_range =
      reply.status == 206 &&
      std::sscanf(reply.header("content-range").c_str(),
                  "bytes %18" SCNu64 "-%18" SCNu64 "/%18" SCNu64, &first, &last, &total) == 3;
  const bool fits = is_range && first == rest_.begin && first <= last && last < total &&
                    total == remote_.nbytes &&
                    (length.empty() || length == std::to_string(last + 1 - first));
  return fits ? last + 1 : 0;
}

void Download::recover() {
  const Reply reply = connection_->take_reply(body_end_ ? 0 : kErrorBodyBytes, calling_thread_);
  connection_.reset();
  // The idle connections may lead to the same sick host.
  if (reply.error || reply.status >= 500) remote_.pool->close_idle();
  Retry retry;
  calling_thread_.run([&] { retry = remote_.on_failure(route_, reply, failures_); });
  failures_.push_back(reply.status);
  route_ = retry.route;
  {
    const std::lock_guard<std::mutex> lock(remote_.mutex);
    remote_.route = route_;
  }
  calling_thread_.sleep(retry.delay_seconds);
}

}  // namespace lazyload
