#include "address_space.hpp"

#include <sys/resource.h>

namespace lazyload {
namespace {

// A checkpoint can have more files than a process may keep open, and each takes up to three.
size_t max_open_files() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::clamp<rlim_t>(limit.rlim_cur / 6, 4, 8192);
}

}  // namespace

AddressSpace::AddressSpace(std::vector<Segment> segments)
    : segments_(std::move(segments)), max_open_files_(max_open_files()) {
  for (Segment& segment : segments_) {
    require(segment.nbytes < kMaxAddress - nbytes_ && segment.file_offset < kMaxAddress,
            "a segment is out of range");
    const u64 file_bytes = segment.remote ? segment.remote->nbytes : segment.file.nbytes;
    require(segment.produce || segment.memory || segment.file_offset + segment.nbytes <= file_bytes,
            "a segment lies outside its file");
    if (segment.remote) has_remote_ = true;
    segment.address = nbytes_;
    nbytes_ += segment.nbytes;
  }
}

const Segment& AddressSpace::segment_at(u64 address) const {
  require(address < nbytes_, "an address lies outside the sources");
  return *std::partition_point(segments_.begin(), segments_.end(), [address](const Segment& s) {
    return s.addresses().end <= address;
  });
}

std::shared_ptr<File> AddressSpace::open(const Segment& segment) {
  std::unique_lock<std::mutex> lock(mutex_);
  std::shared_ptr<Opened>& known = opened_[segment.file.path];
  if (!known) {
    known = std::make_shared<Opened>();
    known->recency = recent_.insert(recent_.begin(), segment.file.path);
  }
  const std::shared_ptr<Opened> opened = known;
  recent_.splice(recent_.begin(), recent_, opened->recency);
  if (recent_.size() > max_open_files_) {
    opened_.erase(recent_.back());
    recent_.pop_back();
  }
  lock.unlock();  // other files are opened meanwhile
  const std::lock_guard<std::mutex> opening(opened->mutex);
  if (!opened->file) opened->file = std::make_shared<File>(segment.file);
  return opened->file;
}

void AddressSpace::close_all() {
  opened_.clear();
  recent_.clear();
  for (const Segment& segment : segments_) {
    if (segment.remote) segment.remote->pool->close_idle();
  }
}

}  // namespace lazyload
