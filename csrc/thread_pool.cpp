#include "thread_pool.hpp"

namespace lazyload {
namespace {

// A worker takes neighbouring jobs, so that two seldom fault on one huge page of the destination.
constexpr size_t kMaxJobsPerTake = 8;
constexpr std::chrono::milliseconds kHeldPoll{2};

}  // namespace

ThreadPool::~ThreadPool() {
  if (!finished_) run_.cancelled = true;
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::grow(size_t size) {
  std::unique_lock<std::mutex> lock(mutex_);
  if (size <= size_) return;
  const size_t wanted = std::min(size, threads_.size() + jobs_ - next_);
  size_ = size;
  lock.unlock();
  threads_.reserve(wanted);
  try {
    while (threads_.size() < wanted) threads_.emplace_back(&ThreadPool::work, this);
  } catch (const std::system_error&) {
    if (threads_.empty()) throw;  // a container's limit on threads only slows the run
  }
}

bool ThreadPool::wait(std::chrono::milliseconds timeout) {
  std::unique_lock<std::mutex> lock(mutex_);
  finished_ = ended_.wait_for(lock, timeout, [this] { return done_ == threads_.size(); });
  if (finished_ && failure_) std::rethrow_exception(failure_);
  return finished_;
}

Span ThreadPool::take() {
  while (run_.held && !run_.cancelled) std::this_thread::sleep_for(kHeldPoll);
  const std::lock_guard<std::mutex> lock(mutex_);
  const size_t first = next_, left = jobs_ - first;
  const size_t most = run_.settings.is_network ? 1 : kMaxJobsPerTake;
  next_ += std::min(left, std::clamp<size_t>(left / (2 * size_), 1, most));
  return {first, next_};
}

void ThreadPool::work() {
  std::exception_ptr failure;
  try {
    Worker worker(run_);
    for (Span taken = take(); !taken.empty(); taken = take()) {
      for (u64 n = taken.begin; n < taken.end; ++n) job_(worker, n);
    }
    worker.drain();
  } catch (const Cancelled&) {
  } catch (...) {
    failure = std::current_exception();
    run_.cancelled = true;
  }
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!failure_) failure_ = failure;
  ++done_;
  ended_.notify_one();
}

}  // namespace lazyload
