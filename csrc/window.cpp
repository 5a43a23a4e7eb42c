#include "window.hpp"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>

namespace lazyload {

// The handler may neither lock nor allocate, so open windows stand in a fixed table. Only the
// thread that opened a window reads it, which keeps the handler from seeing half an entry.
struct WindowEntry {
  std::atomic<pthread_t> owner{0};
  std::atomic<u8*> begin{nullptr};
  std::atomic<u64> nbytes{0};
  std::atomic<bool> faulted{false};
};

namespace {

constexpr size_t kMaxWindows = 256;
constexpr u64 kProbePages = 8;

WindowEntry entries[kMaxWindows];
std::mutex guard_mutex;
int guard_count = 0;
struct sigaction previous;

bool absorb(const u8* address) {
  for (WindowEntry& entry : entries) {
    if (entry.owner != pthread_self()) continue;
    u8* begin = entry.begin;
    if (address < begin || address >= begin + entry.nbytes) continue;
    // Zeros in the file's place let the reader run to its end, with no jump out of its frames.
    entry.faulted = true;
    const int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    return mmap(begin, entry.nbytes, PROT_READ, flags, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool is_fault = info->si_code > 0;  // as opposed to a kill()
  const bool absorbed = is_fault && absorb(static_cast<const u8*>(info->si_addr));
  errno = saved_errno;
  if (absorbed || (previous.sa_handler == SIG_IGN && !is_fault)) return;
  if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
    ::signal(SIGBUS, SIG_DFL);
    raise(SIGBUS);
  } else if (previous.sa_flags & SA_SIGINFO) {
    previous.sa_sigaction(signal, info, context);
  } else {
    previous.sa_handler(signal);
  }
}

}  // namespace

u64 page_bytes() {
  static const u64 bytes = static_cast<u64>(sysconf(_SC_PAGESIZE));
  return bytes;
}

SigbusGuard::SigbusGuard() {
  const std::lock_guard<std::mutex> lock(guard_mutex);
  if (guard_count++ > 0) return;
  struct sigaction ours = {}, displaced = {};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &displaced);
  if (displaced.sa_sigaction != on_bus_error) previous = displaced;
}

SigbusGuard::~SigbusGuard() {
  const std::lock_guard<std::mutex> lock(guard_mutex);
  if (--guard_count > 0) return;
  struct sigaction current = {};
  sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) sigaction(SIGBUS, &previous, nullptr);
}

Window::Window(int fd, Span span)
    : lead_bytes_(span.begin % page_bytes()),
      nbytes_(round_up(lead_bytes_ + span.size(), page_bytes())) {
  void* mapping = mmap(nullptr, nbytes_, PROT_READ, MAP_SHARED, fd,
                       static_cast<off_t>(span.begin - lead_bytes_));
  if (mapping == MAP_FAILED) return;
  mapping_ = static_cast<u8*>(mapping);
  for (WindowEntry& entry : entries) {
    pthread_t nobody = 0;
    if (!entry.owner.compare_exchange_strong(nobody, pthread_self())) continue;
    entry.faulted = false;
    entry.begin = mapping_;
    entry.nbytes = nbytes_;
    entry_ = &entry;
    return;
  }
}

Window::~Window() {
  if (entry_) {
    entry_->nbytes = 0;
    entry_->owner = 0;
  }
  if (mapping_) munmap(mapping_, nbytes_);
}

Cached Window::looks_cached() const {
  const u64 pages = nbytes_ / page_bytes(), probed = std::min(pages, kProbePages);
  unsigned char resident[kProbePages];
  u8* middle = mapping_ + (pages - probed) / 2 * page_bytes();
  if (mincore(middle, probed * page_bytes(), resident) != 0) return Cached::kUnknown;
  const auto is_resident = [](unsigned char flags) { return flags & 1; };
  return std::all_of(resident, resident + probed, is_resident) ? Cached::kYes : Cached::kNo;
}

bool Window::faulted() const { return entry_->faulted; }

}  // namespace lazyload
