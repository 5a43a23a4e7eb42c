#include "gpu_reader.hpp"

namespace lazyload {

GpuReader::Device::~Device() {
  try {
    const cuda::Current current(context);
    arrived.reset();
  } catch (const cuda::Error&) {
    // The driver has shut down, and has let go of the event.
  }
}

void GpuReader::read(const Chunk& chunk, const std::vector<Span>& reads, u8* data) {
  const Memory& memory = *chunk.segment->memory;
  Device& device = devices_.try_emplace(memory.device, memory.device).first->second;
  const cuda::Current current(device.context);
  if (!device.arrived) device.arrived.emplace();
  cuda::Stream stream(memory.stream, device.context);
  for (size_t first = 0, end; first < reads.size(); first = end) {
    // Reads of one length, evenly spaced, are the rows of one pitched copy.
    const Span row = reads[first];
    const u64 pitch = first + 1 < reads.size() ? reads[first + 1].begin - row.begin : 0;
    end = first + 1;
    while (end < reads.size() && reads[end].size() == row.size() &&
           reads[end].begin == reads[end - 1].begin + pitch) {
      ++end;
    }
    const u64 from = memory.pointer + chunk.segment->in_file(row).begin;
    stream.download(data + (row.begin - chunk.span.begin),
                    {from, 0, row.size(), end - first, pitch, pitch});
  }
  device.arrived->record(stream);
  device.arrived->wait();
  stream.mark_drained();
}

}  // namespace lazyload
