// One worker's copies from the memory of GPUs.
#pragma once

#include "driver.hpp"
#include "schedule.hpp"

namespace lazyload {

class GpuReader {
 public:
  // Returns once the bytes have arrived, behind the work on their stream. `data` is for the byte
  // at the chunk's first address.
  void read(const Chunk& chunk, const std::vector<Span>& reads, u8* data);

 private:
  struct Device {
    explicit Device(int ordinal) : context(ordinal) {}
    ~Device();

    cuda::Context context;
    std::optional<cuda::Event> arrived;
  };

  std::map<int, Device> devices_;
};

}  // namespace lazyload
