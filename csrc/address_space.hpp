// All the sources of a load, laid end to end in one range of addresses.
#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "file.hpp"
#include "remote/download.hpp"

namespace lazyload {

// The memory of a live tensor. It must stay as it is for as long as the engine lives.
struct Memory {
  static constexpr int kHost = -1;

  u64 pointer;
  int device = kHost;
  u64 stream = 0;
};

struct Segment {
  u64 nbytes = 0;
  FileIdentity file;
  u64 file_offset = 0;
  // Set for bytes that no file holds as they are. Only the thread that starts a run calls it.
  std::function<void(Span, u8*)> produce;
  std::shared_ptr<RemoteFile> remote{};  // set in place of `file`
  std::optional<Memory> memory{};        // likewise
  u64 address = 0;                       // set by the AddressSpace

  bool is_host_memory() const { return memory && memory->device == Memory::kHost; }
  Span addresses() const { return {address, address + nbytes}; }
  Span in_file(Span span) const {
    return {span.begin - address + file_offset, span.end - address + file_offset};
  }
};

class AddressSpace {
 public:
  explicit AddressSpace(std::vector<Segment> segments);

  u64 nbytes() const { return nbytes_; }
  bool has_remote() const { return has_remote_; }
  const Segment& segment_at(u64 address) const;
  std::shared_ptr<File> open(const Segment& segment);
  // Only between runs.
  void close_all();

 private:
  struct Opened {
    std::list<std::string>::iterator recency;
    std::mutex mutex;
    std::shared_ptr<File> file;
  };

  std::vector<Segment> segments_;
  u64 nbytes_ = 0;
  bool has_remote_ = false;
  size_t max_open_files_;
  std::mutex mutex_;
  std::list<std::string> recent_;
  std::unordered_map<std::string, std::shared_ptr<Opened>> opened_;
};

}  // namespace lazyload
