// What can be learned about a GPU without torch.
#pragma once

#include "driver.hpp"

namespace lazyload {

struct GpuReport {
  std::string name;
  cuda::MemoryInfo memory;
  bool has_watchdog;
};

GpuReport describe_gpu(int device);

// Sends a pattern to the GPU as a load would, and reads it back as a save would.
// Throws if anything differs.
void round_trip(int device);

}  // namespace lazyload
