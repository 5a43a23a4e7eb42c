// An open source file, and the ways to read it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "window.hpp"

namespace lazyload {

// Offsets, lengths and buffers of direct reads are multiples of this.
constexpr u64 kDirectAlignment = 4 * KiB;

// A file as it was when its index was read.
struct FileIdentity {
  std::string path;
  u64 nbytes = 0;
  std::int64_t mtime_ns = 0;
};

class FileDescriptor {
 public:
  FileDescriptor(const std::string& path, int flags);
  ~FileDescriptor();
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;

  int get() const { return fd_; }
  int error() const { return error_; }

 private:
  int fd_;
  int error_;
};

// Whether a path is on a file system that is not known to be a local disk or memory.
bool is_on_network(const std::string& path);

// Each open may cost a round trip, so a descriptor is opened only when it is first needed.
class File {
 public:
  explicit File(FileIdentity identity);

  const std::string& path() const { return identity_.path; }
  int fd() const { return buffered_.get(); }

  void read(Span span, u8* to) const;
  // Has the kernel fetch all of it at once, where a read would fetch a little at a time.
  void prefetch(Span span) const;
  // Reads around the page cache. It may overwrite `to` out to the next kDirectAlignment on both
  // sides. False where the file system refuses.
  bool read_direct(Span span, u8* to);
  // The same for exactly these bytes, which NFS and FUSE allow. False also if a fork came between.
  bool read_direct_unaligned(Span span, u8* to);
  Cached is_cached(Span span, const Window& window);

  void check_unchanged() const;
  [[noreturn]] void fail_to_read(int code) const;

 private:
  struct Extra {
    std::once_flag once;
    std::optional<FileDescriptor> descriptor;
  };

  int open_extra(Extra& extra, int flags);
  bool try_direct(std::atomic<bool>& works, u8* to, u64 offset, u64 needed, u64 capacity);

  FileIdentity identity_;
  FileDescriptor buffered_;
  Extra direct_, probe_;
  std::atomic<bool> direct_works_{true}, unaligned_works_{true};
  bool mincore_is_honest_;
};

}  // namespace lazyload
