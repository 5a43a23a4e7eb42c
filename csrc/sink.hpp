// Where bytes go: host memory, a GPU, a file, or nowhere.
#pragma once

#include <deque>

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
  // Puts one run through a transform, with no stage. False if this channel can't.
  virtual bool put_transformed(const Transform&, const u8*, const Rows&) { return false; }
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
  // Whether a channel must stage some of this copy's bytes, where that takes a second slot.
  virtual bool stages(const Copy&) const { return true; }
  virtual std::unique_ptr<Channel> open_channel(Ring& ring, bool stages) = 0;
};

class NullSink : public Sink {
 public:
  std::unique_ptr<Channel> open_channel(Ring& ring, bool stages) override;
};

class HostSink : public Sink {
 public:
  // `transient` memory is read again at once, so it is written through the cache.
  explicit HostSink(bool transient) : transient_(transient) {}

  bool is_memory() const override { return true; }
  void prepare(Ring& ring, const std::vector<Span>& destinations) override;
  std::unique_ptr<Channel> open_channel(Ring& ring, bool stages = false) override;

 private:
  bool transient_;
};

class CudaSink : public Sink {
 public:
  CudaSink(int device, u64 stream) : device_(device), context_(device), stream_(stream) {}

  bool needs_slots() const override { return true; }
  void prepare(Ring& ring, const std::vector<Span>&) override { ring.pin(device_); }
  bool stages(const Copy& copy) const override;
  std::unique_ptr<Channel> open_channel(Ring& ring, bool stages) override;

 private:
  int device_;
  cuda::Context context_;
  u64 stream_;
};

// Makes an existing file this long, and takes its room on the disk where that can be done.
void reserve_file(const std::string& path, u64 nbytes);

// What one process has written of a record. The xor of all processes' `crc` is the record's.
struct Share {
  u32 crc = 0;
  u64 nbytes = 0;
};

// Writes into the records of an existing file, and checksums them. With an empty path it only
// checksums. Other processes may write other bytes of the same records meanwhile.
class FileSink : public Sink {
 public:
  // `records` are in file order. `is_shared`: some of those processes are on other hosts.
  FileSink(std::string path, std::vector<Span> records, bool is_shared);

  std::unique_ptr<Channel> open_channel(Ring& ring, bool stages) override;
  void write(const u8* from, const Rows& rows);
  // Syncs the file.
  std::vector<Share> finish();

 private:
  // Pages that were written through the cache, and may not have reached the disk.
  struct Dirty {
    Span span;
    u64 nbytes;
    bool is_whole;  // no other write touches the pages inside it
  };

  void checksum(const u8* from, const Rows& rows);
  bool write_direct(const u8* from, const Rows& rows);
  void write_cached(const u8* from, const Rows& rows);
  void make_room(u64 nbytes);
  void evict(const Dirty& written) const;
  void sync(Span span, unsigned flags) const;

  const std::string path_;
  const std::vector<Span> records_;
  FileDescriptor file_;
  const bool is_on_overlay_;
  std::optional<FileDescriptor> direct_;
  std::once_flag probed_;
  std::mutex mutex_;
  std::vector<Share> shares_;
  std::deque<Dirty> dirty_;
  u64 dirty_bytes_ = 0;
};

// How much of the host memory in `span` has pages behind it.
u64 resident_bytes(Span span);

}  // namespace lazyload
