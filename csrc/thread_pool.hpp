// Threads that share a numbered list of jobs. The first failure stops them all.
#pragma once

#include <thread>

#include "worker.hpp"

namespace lazyload {

using Job = std::function<void(Worker& worker, size_t index)>;

class ThreadPool {
 public:
  ThreadPool(RunState& run, size_t jobs, const Job& job) : run_(run), jobs_(jobs), job_(job) {}
  ~ThreadPool();

  // Starts threads until there are `size`, or one for each job that is left.
  void grow(size_t size);
  // Whether all have ended. Rethrows their failure.
  bool wait(std::chrono::milliseconds timeout);

 private:
  Span take();
  void work();

  RunState& run_;
  const size_t jobs_;
  const Job& job_;
  std::mutex mutex_;
  std::condition_variable ended_;
  size_t size_ = 0, next_ = 0, done_ = 0;
  bool finished_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> threads_;
};

}  // namespace lazyload
