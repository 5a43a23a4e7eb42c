#include "file.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>

namespace lazyload {
namespace {

constexpr int kReadNoWait = 8;                 // RWF_NOWAIT, which older C libraries do not declare
constexpr u64 kPrefetchStepBytes = 128 * KiB;  // the kernel may ignore the rest of a longer range

// From statfs(2).
constexpr u32 kLocalFileSystems[] = {
    0xEF53,      // ext4
    0x58465342,  // XFS
    0x9123683E,  // btrfs
    0x2FC12FC1,  // ZFS
    0xF2F52010,  // F2FS
    0xCA451A4E,  // bcachefs
    0x794C7630,  // overlayfs
    0x01021994,  // tmpfs
    0x858458F6,  // ramfs
    0x73717368,  // squashfs
    0xE0F5E1E2,  // EROFS
    0x4D44,      // FAT
    0x2011BAB0,  // exFAT
    0x7366746E,  // ntfs3
};

// Reads until `needed` bytes have come. Returns 0, or an errno (ENODATA at the file's end).
int read_at_least(int fd, u8* to, u64 offset, u64 needed, u64 capacity) {
  for (u64 done = 0; done < needed;) {
    const ssize_t count = pread(fd, to + done, capacity - done, static_cast<off_t>(offset + done));
    if (count == 0) return ENODATA;
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) done += static_cast<u64>(count);
  }
  return 0;
}

// Rises when a fork begins, and again when it has ended.
u64 fork_edges() {
  static std::atomic<u64> edges{0};
  static const auto count = [] { ++edges; };
  [[maybe_unused]] static const int registered = pthread_atfork(count, count, count);
  return edges;
}

}  // namespace

FileDescriptor::FileDescriptor(const std::string& path, int flags)
    : fd_(open(path.c_str(), flags | O_CLOEXEC)), error_(fd_ < 0 ? errno : 0) {}

FileDescriptor::~FileDescriptor() {
  if (fd_ >= 0) close(fd_);
}

bool is_on_network(const std::string& path) {
  struct statfs status;
  if (statfs(path.c_str(), &status) != 0) return false;
  const auto end = std::end(kLocalFileSystems);
  return std::find(std::begin(kLocalFileSystems), end, static_cast<u32>(status.f_type)) == end;
}

File::File(FileIdentity identity) : identity_(std::move(identity)), buffered_(path(), O_RDONLY) {
  if (buffered_.error()) throw FileError(path(), "cannot open it", buffered_.error());
  check_unchanged();
  // To a user who can't write the file, mincore calls every page cached, even past the end.
  const u64 past_end = round_up(identity_.nbytes, kHugePage) + 512 * kHugePage;
  const Window nothing(fd(), {past_end, past_end + 1});
  mincore_is_honest_ = nothing.mapped() && nothing.looks_cached() == Cached::kNo;
}

void File::read(Span span, u8* to) const {
  if (const int code = read_at_least(fd(), to, span.begin, span.size(), span.size())) {
    fail_to_read(code);
  }
}

void File::prefetch(Span span) const {
  for (u64 at = span.begin; at < span.end; at += kPrefetchStepBytes) {
    const auto nbytes = static_cast<off_t>(std::min(kPrefetchStepBytes, span.end - at));
    posix_fadvise(fd(), static_cast<off_t>(at), nbytes, POSIX_FADV_WILLNEED);
  }
}

bool File::read_direct(Span span, u8* to) {
  const u64 lead = span.begin % kDirectAlignment, needed = lead + span.size();
  return try_direct(direct_works_, to - lead, span.begin - lead, needed,
                    round_up(needed, kDirectAlignment));
}

bool File::read_direct_unaligned(Span span, u8* to) {
  // After a fork, an older kernel may give this process a copy of a page that is still being
  // filled.
  const u64 forks = fork_edges();
  const bool is_read = try_direct(unaligned_works_, to, span.begin, span.size(), span.size());
  return is_read && forks % 2 == 0 && forks == fork_edges();
}

bool File::try_direct(std::atomic<bool>& works, u8* to, u64 offset, u64 needed, u64 capacity) {
  const int direct = works ? open_extra(direct_, O_DIRECT) : -1;
  if (direct < 0) return false;
  const int code = read_at_least(direct, to, offset, needed, capacity);
  // EFAULT: some kernels can't pin pages that the GPU's driver has registered.
  if (code == EINVAL || code == EFAULT || code == EOPNOTSUPP) return works = false;
  if (code) fail_to_read(code);
  return true;
}

int File::open_extra(Extra& extra, int flags) {
  std::call_once(extra.once, [&] {
    // By the descriptor, so that it is the same file although the path may have been replaced.
    extra.descriptor.emplace("/proc/self/fd/" + std::to_string(fd()), O_RDONLY | flags);
    posix_fadvise(extra.descriptor->get(), 0, 0, POSIX_FADV_RANDOM);  // or a probe would read ahead
  });
  return extra.descriptor->get();
}

Cached File::is_cached(Span span, const Window& window) {
  if (mincore_is_honest_ && window.mapped()) return window.looks_cached();
  // A miss brings its page in, so the next load must ask about another one. Two pages are asked
  // for, since a fast disk sometimes answers before the kernel looks.
  const u64 ticks = static_cast<u64>(std::chrono::steady_clock::now().time_since_epoch().count());
  for (const u64 turn : {u64{0}, span.size() / 2}) {
    u8 byte;
    const iovec one{&byte, 1};
    const u64 offset = span.begin + (ticks * 4099 + turn) % span.size();
    if (syscall(SYS_preadv2, open_extra(probe_, 0), &one, 1, offset, 0, kReadNoWait) < 0) {
      return errno == EAGAIN ? Cached::kNo : Cached::kUnknown;
    }
  }
  return Cached::kYes;
}

void File::check_unchanged() const {
  struct stat now;
  if (fstat(fd(), &now) != 0) throw FileError(path(), "cannot read it", errno);
  const u64 nbytes = static_cast<u64>(now.st_size);
  if (nbytes < identity_.nbytes) {
    throw FileError(path() + " was truncated from " + std::to_string(identity_.nbytes) + " to " +
                    std::to_string(nbytes) +
                    " bytes while it was being read. Load it again once nothing writes to it.");
  }
  const auto mtime_ns = static_cast<__int128_t>(now.st_mtim.tv_sec) * 1000000000;
  if (nbytes != identity_.nbytes ||
      static_cast<std::int64_t>(mtime_ns + now.st_mtim.tv_nsec) != identity_.mtime_ns) {
    throw FileError(path() +
                    " changed while it was being read. Load it again once nothing writes to it.");
  }
}

void File::fail_to_read(int code) const {
  check_unchanged();
  throw FileError(path(), "the disk or network file system failed in mid-read", code);
}

}  // namespace lazyload
