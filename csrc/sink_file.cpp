#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "kernels/crc.hpp"
#include "sink.hpp"

namespace lazyload {
namespace {

// Dirty pages can't be reclaimed, and count against a container's limit.
constexpr u64 kMaxDirtyBytes = 64 * MiB;
// Shorter writes are left to the final sync, which joins them.
constexpr u64 kMinWriteBackBytes = 128 * KiB;

class FileChannel : public Channel {
 public:
  FileChannel(Ring& ring, FileSink& sink) : Channel(ring, ring.slot_bytes() / 2), sink_(sink) {}

  bool gathers(u64 run) const override { return run < stage_bytes() / 2; }

  void put(const u8* from, const Rows& rows) override {
    for (u64 row = 0; row < rows.count; ++row) {
      sink_.write(rows.to + row * rows.to_stride, from + row * rows.from_stride, rows.run);
    }
  }

 private:
  FileSink& sink_;
};

bool is_unsupported(int code) { return code == EOPNOTSUPP || code == ENOSYS || code == EINVAL; }

}  // namespace

FileSink::FileSink(std::string path, u64 nbytes, std::vector<Span> records)
    : path_(std::move(path)), file_(path_, O_WRONLY), crcs_(std::move(records)) {
  if (path_.empty()) return;
  if (file_.error()) fail(file_.error());
  const bool reserved = fallocate(file_.get(), 0, 0, static_cast<off_t>(nbytes)) == 0;
  if (!reserved && errno != EINTR && !is_unsupported(errno)) fail(errno);
}

std::unique_ptr<Channel> FileSink::open_channel(Ring& ring) {
  return std::make_unique<FileChannel>(ring, *this);
}

void FileSink::write(u64 offset, const u8* from, u64 nbytes) {
  // The CRC comes first: it turns a window's lost page into zeros, where pwrite would blame the
  // destination with EFAULT.
  std::vector<CrcPiece> pieces;
  crcs_.reserve({offset, offset + nbytes}, pieces);
  for (const CrcPiece& piece : pieces) {
    crcs_.add(piece, crc32(0, from + (piece.span.begin - offset), piece.span.size()));
  }
  if (path_.empty()) return;
  for (u64 done = 0; done < nbytes;) {
    const ssize_t count =
        pwrite(file_.get(), from + done, nbytes - done, static_cast<off_t>(offset + done));
    if (count == 0) fail(ENOSPC);
    if (count < 0 && errno != EINTR) fail(errno);
    if (count > 0) done += static_cast<u64>(count);
  }
  if (nbytes >= kMinWriteBackBytes) write_back({offset, offset + nbytes});
}

void FileSink::write_back(Span written) {
  const auto sync = [this](Span span, unsigned flags) {
    const int result = sync_file_range(file_.get(), static_cast<off_t>(span.begin),
                                       static_cast<off_t>(span.size()), flags);
    // A write error is reported only once, so fsync would not repeat it.
    if (result != 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT)) fail(errno);
  };
  sync(written, SYNC_FILE_RANGE_WRITE);
  std::unique_lock<std::mutex> lock(mutex_);
  dirty_.push_back(written);
  dirty_bytes_ += written.size();
  while (dirty_bytes_ > kMaxDirtyBytes) {
    const Span oldest = dirty_.front();
    dirty_.pop_front();
    dirty_bytes_ -= oldest.size();
    lock.unlock();
    sync(oldest, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    posix_fadvise(file_.get(), static_cast<off_t>(oldest.begin), static_cast<off_t>(oldest.size()),
                  POSIX_FADV_DONTNEED);
    lock.lock();
  }
}

std::vector<Checksum> FileSink::finish() {
  if (!path_.empty() && fsync(file_.get()) != 0) fail(errno);
  return crcs_.take_completed();
}

void FileSink::fail(int code) const { throw FileError(path_, "cannot write it", code); }

}  // namespace lazyload
