#include "gpu_info.hpp"

#include "engine.hpp"

namespace lazyload {

GpuReport describe_gpu(int device) {
  const cuda::Context context(device);
  const cuda::Current current(context);
  return {context.name(), cuda::memory_info(), context.has_watchdog()};
}

void round_trip(int device) {
  constexpr u64 kBytes = 6 * MiB;  // enough to reuse a slot
  const auto fill = [](Span span, u8* to) {
    for (u64 at = span.begin; at < span.end; ++at) *to++ = static_cast<u8>(at % 251);
  };
  const cuda::Context context(device);
  const cuda::Current current(context);
  const cuda::DeviceBuffer buffer(kBytes);
  Engine engine({Segment{kBytes, {}, 0, fill}}, {}, {});
  CudaSink sink(device, 0);
  engine.run({0, buffer.address(), kBytes, 0, kBytes, 0}, {}, sink,
             [](u64, bool) { return false; });
  if (!engine.ring().pin_failure().empty()) throw cuda::Error(engine.ring().pin_failure());

  std::vector<u8> sent(kBytes), returned(kBytes);
  fill({0, kBytes}, sent.data());
  buffer.download(returned.data(), kBytes);
  if (returned != sent) throw cuda::Error("the bytes came back changed");
}

}  // namespace lazyload
