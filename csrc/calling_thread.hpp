// The thread that made the call. Only it may run Python, so workers hand it their callbacks.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace lazyload {

// Thrown to unwind a worker once another has failed.
struct Cancelled {};

class CallingThread {
 public:
  using Callback = std::function<void()>;

  // `poll` stops the call by throwing.
  CallingThread(const std::atomic<bool>& cancelled, Callback poll)
      : cancelled_(cancelled), poll_(std::move(poll)) {}

  // A thread that waits calls this many times a second. It throws once the call is cancelled.
  void check();
  void sleep(double seconds);
  // Returns once the calling thread has run it. Its exceptions are thrown on that thread.
  void run(const Callback& callback);
  // For the calling thread, while workers run.
  void run_pending();

 private:
  bool is_current() const { return std::this_thread::get_id() == thread_; }

  const std::thread::id thread_ = std::this_thread::get_id();
  const std::atomic<bool>& cancelled_;
  const Callback poll_;
  std::chrono::steady_clock::time_point polled_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  std::condition_variable served_;
  std::deque<const Callback*> callbacks_;
  const Callback* running_ = nullptr;
};

}  // namespace lazyload
