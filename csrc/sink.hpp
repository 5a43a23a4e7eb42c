// Where bytes go: host memory, a GPU, a file, or nowhere.
#pragma once

#include <deque>

#include "crc_accumulator.hpp"
#include "file.hpp"
#include "ring.hpp"

namespace lazyload {

// One worker's handle on a sink. It lives and dies on that worker's thread.
class Channel {
 public:
  Channel(Ring& ring, u64 stage_bytes) : ring_(ring), stage_bytes_(stage_bytes) {}
  virtual ~Channel() = default;

  // A slot that nothing reads any more, until `end_chunk`.
  virtual u8* next_slot();
  // Memory for at most `stage_bytes` that are made on the way, until the `put` that follows.
  virtual u8* stage(u64 nbytes);
  u64 stage_bytes() const { return stage_bytes_; }
  // Whether rows of this length are better joined first.
  virtual bool gathers(u64) const { return false; }

  virtual void put(const u8* from, const Rows& rows) = 0;
  // Puts one run, and continues `crc` over it.
  virtual u32 put_with_crc(u32 crc, const u8* from, const Rows& run);
  virtual void end_chunk() { slot_.reset(); }
  // Returns once all that was put has arrived.
  virtual void drain() {}

 private:
  Ring& ring_;
  const u64 stage_bytes_;
  Ring::Lease slot_;
  std::vector<u8> stage_;
};

class Sink {
 public:
  virtual ~Sink() = default;

  // Whether `put` may be given only bytes of the current slot or stage.
  virtual bool needs_slots() const { return false; }
  // Whether a destination is an address that a read can be given.
  virtual bool is_memory() const { return false; }
  virtual void prepare(Ring&, const std::vector<Span>&) {}
  virtual std::unique_ptr<Channel> open_channel(Ring& ring) = 0;
};

class NullSink : public Sink {
 public:
  std::unique_ptr<Channel> open_channel(Ring& ring) override;
};

class HostSink : public Sink {
 public:
  // `transient` memory is read again at once, so it is written through the cache.
  explicit HostSink(bool transient) : transient_(transient) {}

  bool is_memory() const override { return true; }
  void prepare(Ring& ring, const std::vector<Span>& destinations) override;
  std::unique_ptr<Channel> open_channel(Ring& ring) override;

 private:
  bool transient_;
};

class CudaSink : public Sink {
 public:
  CudaSink(int device, u64 stream) : device_(device), context_(device), stream_(stream) {}

  bool needs_slots() const override { return true; }
  void prepare(Ring& ring, const std::vector<Span>&) override { ring.pin(device_); }
  std::unique_ptr<Channel> open_channel(Ring& ring) override;

 private:
  int device_;
  cuda::Context context_;
  u64 stream_;
};

// Writes into an existing file, and checksums the records that it is told of. With an empty
// path it only checksums.
class FileSink : public Sink {
 public:
  FileSink(std::string path, u64 nbytes, std::vector<Span> records);

  std::unique_ptr<Channel> open_channel(Ring& ring) override;
  void write(u64 offset, const u8* from, u64 nbytes);
  // Syncs the file.
  std::vector<Checksum> finish();

 private:
  void write_back(Span written);
  [[noreturn]] void fail(int code) const;

  std::string path_;
  FileDescriptor file_;
  CrcAccumulator crcs_;
  std::mutex mutex_;
  std::deque<Span> dirty_;
  u64 dirty_bytes_ = 0;
};

// How much of the host memory in `span` has pages behind it.
u64 resident_bytes(Span span);

}  // namespace lazyload
