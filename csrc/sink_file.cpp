#include <fcntl.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <cerrno>

#include "kernels/crc.hpp"
#include "sink.hpp"

namespace lazyload {
namespace {

// Dirty pages can't be reclaimed, and count against a container's limit.
constexpr u64 kMaxDirtyBytes = 56 * MiB;
// The kernel is asked to write back about so much at once.
constexpr u64 kWriteBackBytes = 2 * MiB;
// Shorter writes are joined with their neighbours first.
constexpr u64 kMinWriteBackBytes = 128 * KiB;
constexpr u32 kOverlayFs = 0x794C7630;  // from statfs(2)

class FileChannel : public Channel {
 public:
  FileChannel(Ring& ring, FileSink& sink) : Channel(ring, ring.slot_bytes() / 2), sink_(sink) {}

  bool gathers(u64 run) const override { return run < stage_bytes() / 2; }
  void put(const u8* from, const Rows& rows) override { sink_.write(from, rows); }

 private:
  FileSink& sink_;
};

bool is_unsupported(int code) { return code == EOPNOTSUPP || code == ENOSYS || code == EINVAL; }

void check(const std::string& path, int code) {
  if (code) throw FileError(path, "cannot write it", code);
}

bool is_on_overlay(int fd) {
  struct statfs status;
  return fstatfs(fd, &status) == 0 && static_cast<u32>(status.f_type) == kOverlayFs;
}

Span span_of(const Rows& rows) {
  return {rows.to, rows.to + (rows.count - 1) * rows.to_stride + rows.run};
}

// Returns 0, or an errno.
int write_rows(int fd, const u8* from, const Rows& rows) {
  for (u64 row = 0; row < rows.count; ++row) {
    for (u64 done = 0; done < rows.run;) {
      const ssize_t count = pwrite(fd, from + row * rows.from_stride + done, rows.run - done,
                                   static_cast<off_t>(rows.to + row * rows.to_stride + done));
      if (count == 0) return ENOSPC;
      if (count < 0 && errno != EINTR) return errno;
      if (count > 0) done += static_cast<u64>(count);
    }
  }
  return 0;
}

}  // namespace

void reserve_file(const std::string& path, u64 nbytes) {
  const FileDescriptor file(path, O_WRONLY);
  check(path, file.error());
  if (fallocate(file.get(), 0, 0, static_cast<off_t>(nbytes)) == 0) return;
  if (errno != EINTR && !is_unsupported(errno)) check(path, errno);
  if (ftruncate(file.get(), static_cast<off_t>(nbytes)) != 0) check(path, errno);
}

FileSink::FileSink(std::string path, std::vector<Span> records, bool is_shared)
    : path_(std::move(path)),
      records_(std::move(records)),
      file_(path_, O_WRONLY),
      is_on_overlay_(is_on_overlay(file_.get())),
      shares_(records_.size()) {
  if (path_.empty()) return;
  check(path_, file_.error());
  if (!is_shared) return;
  const int code = direct_.emplace(path_, O_WRONLY | O_DIRECT).error();
  is_unsupported(code) ? direct_.reset() : check(path_, code);
}

std::unique_ptr<Channel> FileSink::open_channel(Ring& ring, bool) {
  return std::make_unique<FileChannel>(ring, *this);
}

void FileSink::write(const u8* from, const Rows& rows) {
  if (rows.run == 0 || rows.count == 0) return;
  // The CRC comes first: it turns a window's lost page into zeros, where pwrite would blame the
  // destination with EFAULT.
  checksum(from, rows);
  if (path_.empty() || write_direct(from, rows)) return;
  const u64 step = kWriteBackBytes / std::max(rows.to_stride, rows.run) + 1;
  for (u64 row = 0; row < rows.count; row += step) {
    write_cached(from + row * rows.from_stride,
                 {0, rows.to + row * rows.to_stride, rows.run, std::min(step, rows.count - row),
                  rows.from_stride, rows.to_stride});
  }
}

void FileSink::checksum(const u8* from, const Rows& rows) {
  const Span span = span_of(rows);
  const auto record = std::partition_point(records_.begin(), records_.end(),
                                           [span](Span each) { return each.end < span.end; });
  require(record != records_.end() && record->begin <= span.begin, "a write leaves its record");
  const u32 crc = crc32_rows(from, rows.from_stride, rows.run, rows.count, rows.to_stride);
  const u32 shifted = crc32_shift(crc, record->end - span.end);
  const std::lock_guard<std::mutex> lock(mutex_);
  Share& share = shares_[record - records_.begin()];
  share.crc ^= shifted;
  share.nbytes += rows.count * rows.run;
}

// A host's cache may write back a whole page, over the bytes that another host has put there. NFS
// also flushes the whole file at each change between the two ways, so all writes go this way.
bool FileSink::write_direct(const u8* from, const Rows& rows) {
  // One byte decides for good. A file system that refuses it is coherent, but might lose a direct
  // write of whole sectors beside a cached one.
  int code = 0;
  std::call_once(probed_, [&] {  // it must not throw: with an older glibc, the others would hang
    const u8 first = *from;
    if (direct_) code = write_rows(direct_->get(), &first, {0, rows.to, 1});
    if (is_unsupported(code)) direct_.reset();
  });
  if (!direct_) return false;
  check(path_, code);
  code = write_rows(direct_->get(), from, rows);
  if (code == EFAULT) {  // some kernels can't pin pages that the GPU's driver has registered
    code = 0;
    for (u64 row = 0; row < rows.count && !code; ++row, from += rows.from_stride) {
      const std::vector<u8> copy(from, from + rows.run);
      code = write_rows(direct_->get(), copy.data(), {0, rows.to + row * rows.to_stride, rows.run});
    }
  }
  check(path_, code);
  return true;
}

void FileSink::write_cached(const u8* from, const Rows& rows) {
  const Span span = span_of(rows);
  const u64 nbytes = round_up(span.end, page_bytes()) - round_down(span.begin, page_bytes());
  const bool is_whole = rows.run >= kMinWriteBackBytes;
  make_room(nbytes);
  check(path_, write_rows(file_.get(), from, rows));
  // The pages of short rows wait, since other processes will soon fill them.
  if (is_whole) sync(span, SYNC_FILE_RANGE_WRITE);
  const std::lock_guard<std::mutex> lock(mutex_);
  if (is_whole || dirty_.empty() || dirty_.back().nbytes >= kWriteBackBytes) {
    return dirty_.push_back({span, nbytes, is_whole && rows.count == 1});
  }
  Dirty& last = dirty_.back();
  const Span both{std::min(last.span.begin, span.begin), std::max(last.span.end, span.end)};
  last = {both, last.nbytes + nbytes, false};
}

void FileSink::make_room(u64 nbytes) {
  std::unique_lock<std::mutex> lock(mutex_);
  dirty_bytes_ += nbytes;
  // overlayfs, a container's own file system, ignores sync_file_range. The lock holds the others
  // up.
  if (is_on_overlay_ && dirty_bytes_ > kMaxDirtyBytes && !dirty_.empty()) {
    if (fdatasync(file_.get()) != 0) check(path_, errno);
    for (; !dirty_.empty(); dirty_.pop_front()) {
      dirty_bytes_ -= dirty_.front().nbytes;
      evict(dirty_.front());
    }
  }
  while (dirty_bytes_ > kMaxDirtyBytes && !dirty_.empty()) {
    const Dirty oldest = dirty_.front();
    dirty_.pop_front();
    dirty_bytes_ -= oldest.nbytes;
    lock.unlock();
    const Span span = oldest.span;
    sync(span, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    evict(oldest);
    lock.lock();
  }
}

void FileSink::evict(const Dirty& written) const {
  if (!written.is_whole) return;  // its pages would have to be read again for their next write
  posix_fadvise(file_.get(), static_cast<off_t>(written.span.begin),
                static_cast<off_t>(written.span.size()), POSIX_FADV_DONTNEED);
}

void FileSink::sync(Span span, unsigned flags) const {
  const int result = sync_file_range(file_.get(), static_cast<off_t>(span.begin),
                                     static_cast<off_t>(span.size()), flags);
  // A write error is reported only once, so fsync would not repeat it.
  if (result != 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT)) check(path_, errno);
}

std::vector<Share> FileSink::finish() {
  if (!path_.empty() && fsync(file_.get()) != 0) check(path_, errno);
  return shares_;
}

}  // namespace lazyload
