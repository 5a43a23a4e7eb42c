#include "calling_thread.hpp"

#include <algorithm>

namespace lazyload {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kInterval{25};

}  // namespace

void CallingThread::check() {
  if (cancelled_) throw Cancelled{};
  if (!is_current() || Clock::now() - polled_ < kInterval) return;
  poll_();
  polled_ = Clock::now();
}

void CallingThread::sleep(double seconds) {
  const auto end = Clock::now() + std::chrono::duration<double>(seconds);
  for (check(); Clock::now() < end; check()) std::this_thread::sleep_for(kInterval);
}

void CallingThread::run(const Callback& callback) {
  if (is_current()) return callback();
  std::unique_lock<std::mutex> lock(mutex_);
  callbacks_.push_back(&callback);
  while (true) {
    served_.wait_for(lock, kInterval);
    if (running_ == &callback) continue;  // it uses this thread's stack
    const auto queued = std::find(callbacks_.begin(), callbacks_.end(), &callback);
    if (queued == callbacks_.end()) return;
    if (!cancelled_) continue;
    callbacks_.erase(queued);
    throw Cancelled{};
  }
}

void CallingThread::run_pending() {
  std::unique_lock<std::mutex> lock(mutex_);
  while (!callbacks_.empty()) {
    running_ = callbacks_.front();
    lock.unlock();
    try {
      (*running_)();
    } catch (...) {  // it stays in the queue, until its worker is cancelled
      lock.lock();
      running_ = nullptr;
      throw;
    }
    lock.lock();
    running_ = nullptr;
    callbacks_.pop_front();
    served_.notify_all();
  }
}

}  // namespace lazyload
