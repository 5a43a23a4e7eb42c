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
  const Segment on_gpu{kBytes, {}, 0, {}, {}, Memory{buffer.address(), device, 0}};
  Engine engine({Segment{kBytes, {}, 0, fill}, on_gpu}, {}, {});
  const auto copy = [&engine](u64 from, u64 to, Sink&& sink) {
    engine.run({from, to, kBytes, 0, kBytes, 0}, {}, sink, [](u64, bool) { return false; });
  };
  std::vector<u8> sent(kBytes), returned(kBytes);
  fill({0, kBytes}, sent.data());
  copy(0, buffer.address(), CudaSink(device, 0));
  copy(kBytes, reinterpret_cast<u64>(returned.data()), HostSink(true));
  if (!engine.ring().pin_failure().empty()) throw cuda::Error(engine.ring().pin_failure());
  if (returned != sent) throw cuda::Error("the bytes came back changed");
}

}  // namespace lazyload
