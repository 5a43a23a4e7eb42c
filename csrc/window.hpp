// A mapped part of a file that survives SIGBUS.
#pragma once

#include "span.hpp"

namespace lazyload {

u64 page_bytes();

// While one exists, a fault inside a Window marks that window instead of killing the process.
// Every other SIGBUS goes to whoever handled it before.
class SigbusGuard {
 public:
  SigbusGuard();
  ~SigbusGuard();
  SigbusGuard(const SigbusGuard&) = delete;
  SigbusGuard& operator=(const SigbusGuard&) = delete;
};

struct WindowEntry;
enum class Cached { kYes, kNo, kUnknown };

class Window {
 public:
  // `span` is in bytes of the file. Check `mapped()`: not every file system can map.
  Window(int fd, Span span);
  ~Window();
  Window(const Window&) = delete;
  Window& operator=(const Window&) = delete;

  bool mapped() const { return entry_ != nullptr; }
  const u8* data() const { return mapping_ + lead_bytes_; }
  // What mincore says of the pages in the middle. This touches none of them.
  Cached looks_cached() const;
  // Whether a read hit a page that is gone. It then saw zeros.
  bool faulted() const;

 private:
  u64 lead_bytes_;
  u64 nbytes_;
  u8* mapping_ = nullptr;
  WindowEntry* entry_ = nullptr;
};

}  // namespace lazyload
