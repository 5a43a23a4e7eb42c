// For libFuzzer: any list of copies is either refused, or moves exactly the values that it names.
#include "engine.hpp"

#include <fuzzer/FuzzedDataProvider.h>
#include <sys/stat.h>
#include <zlib.h>

#include <cstdio>
#include <cstring>
#include <random>

using namespace lazyload;

namespace {

constexpr u64 kFileBytes = 5 * MiB + 123;

void expect(bool condition) {
  if (!condition) std::abort();
}

struct RandomFile {
  std::vector<u8> bytes = std::vector<u8>(kFileBytes);
  FileIdentity identity;

  RandomFile() {
    std::generate(bytes.begin(), bytes.end(), std::mt19937());
    for (u8& byte : bytes) byte &= 0xBF;  // so that every float is finite, and small
    std::FILE* file = std::tmpfile();
    struct stat status;
    expect(file && std::fwrite(bytes.data(), kFileBytes, 1, file) == 1 && std::fflush(file) == 0 &&
           fstat(fileno(file), &status) == 0);
    identity = {"/proc/self/fd/" + std::to_string(fileno(file)), kFileBytes,
                status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec};
  }
};

// Mostly small, so that a fair share of the lists is valid.
u64 number(FuzzedDataProvider& input) {
  return input.ConsumeIntegralInRange<u64>(
      0, input.PickValueInArray({u64{3}, u64{255}, 64 * KiB - 1, 2 * MiB, ~u64{0}}));
}

u64 transform_field(FuzzedDataProvider& input) {
  const u64 from = input.ConsumeIntegralInRange(0, 6), to = input.ConsumeIntegralInRange(0, 6);
  const u64 fixes = input.ConsumeIntegralInRange(0, 7),
            nbytes = input.PickValueInArray({1, 2, 4, 8, 16});
  return (from | to << 4 | fixes << 8 | nbytes << 12) << 8;
}

// Any list of matrices is refused, or stays inside the results that it names.
void quantize(FuzzedDataProvider& input, Engine& engine) {
  const bool is_grouped = input.ConsumeBool();
  const u64 rows = number(input) % 300, type = input.ConsumeIntegralInRange(1, 3);
  const u64 columns = round_down(number(input) % 20000, is_grouped ? 128 : 1);
  const u64 code = input.ConsumeIntegralInRange(0, 4),
            group_rows = input.PickValueInArray({1, 128});
  const u64 scale_bytes = is_glms(Code(code)) ? 2 : float_bytes(Type(type));
  std::vector<u8> values(rows * columns * code_bits(Code(code)) / 8),
      scales(scale_bytes * ((rows + group_rows - 1) / group_rows) *
             (is_grouped ? columns / 128 : 1));
  std::vector<u64> descriptors{rows,
                               columns,
                               type,
                               code,
                               group_rows,
                               is_grouped ? 128 : columns,
                               reinterpret_cast<u64>(values.data()),
                               reinterpret_cast<u64>(scales.data()),
                               0,
                               2};
  for (int panel = 0; panel < 2; ++panel) {
    for (int field = 0; field < 7; ++field) descriptors.push_back(number(input));
    descriptors.push_back((transform_field(input) & ~u64{0xF000}) | type << 12);
  }
  HostSink sink(false);
  engine.quantize(descriptors, sink, [](u64, bool) { return false; });
}

// One copy, and its own allocation, so that the address sanitizer sees a write outside it.
struct Move {
  std::vector<u8> destination;
  u64 from, offset, run;
  std::vector<Axis> axes;
  u64 transform = 0;

  Move(FuzzedDataProvider& input, std::vector<u64>& descriptors)
      : destination(number(input) % MiB),
        from(number(input)),
        offset(number(input)),
        run(number(input)),
        axes(input.ConsumeIntegralInRange(0, 4)) {
    const auto address = reinterpret_cast<u64>(destination.data());
    if (input.ConsumeBool()) {
      transform = transform_field(input);
      run = run % 5000 * (transform >> 20);
    }
    descriptors.insert(descriptors.end(),
                       {from, address, destination.size(), offset, run, axes.size() | transform});
    for (Axis& axis : axes) {
      axis = {number(input), number(input), number(input), 0};
      descriptors.insert(descriptors.end(), {axis.count, axis.from_stride, axis.to_stride});
    }
  }

  // Bytes that the copy writes twice may come in either order.
  void check(const std::vector<u8>& source) const {
    const Transform how = Transform::decode(transform);
    const u64 to_run = how.scaled(run);
    u64 rows = run ? 1 : 0;
    for (const Axis& axis : axes) rows *= axis.count;
    std::vector<u8> expected(destination.size()), writes(destination.size());
    for (u64 row = 0; row < rows; ++row) {
      u64 at = from, to = offset, rest = row;
      for (const Axis& axis : axes) {
        at += rest % axis.count * axis.from_stride;
        to += rest % axis.count * axis.to_stride;
        rest /= axis.count;
      }
      expect(at + run <= source.size() && to + to_run <= destination.size());
      how.apply(&expected[to], &source[at], run / how.from_bytes);
      for (u64 n = to; n < to + to_run; ++n) writes[n] += writes[n] < 2;
    }
    for (u64 n = 0; rows > 0 && n < expected.size(); ++n) {
      expect(writes[n] > 1 || destination[n] == expected[n]);
    }
  }
};

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const u8* data, size_t size) {
  static const RandomFile file;
  FuzzedDataProvider input(data, size);
  std::vector<Segment> segments(input.ConsumeIntegralInRange(1, 3));
  std::vector<u8> source;
  for (Segment& segment : segments) {
    const u64 offset = 2 * MiB - number(input) % (2 * MiB);  // near the end of a slot
    segment = {number(input) % (3 * MiB), file.identity, offset, {}};
    const Memory memory{reinterpret_cast<u64>(&file.bytes[offset])};
    if (offset % 3 == 0) segment = {segment.nbytes, {}, 0, {}, {}, memory};
    source.insert(source.end(), &file.bytes[offset], &file.bytes[offset + segment.nbytes]);
  }
  std::vector<Span> records(input.ConsumeIntegralInRange(0, 3));
  for (Span& record : records) record = {number(input), number(input)};
  std::vector<u64> descriptors;
  std::list<Move> moves;
  for (int n = input.ConsumeIntegralInRange(0, 4); n > 0; --n)
    moves.emplace_back(input, descriptors);

  std::vector<Checksum> checksums;
  try {
    const auto io = static_cast<Io>(input.ConsumeIntegralInRange(0, 3));
    const int workers = input.ConsumeIntegralInRange(1, 8);
    const u64 buffer_bytes = input.PickValueInArray({64 * KiB, 32 * MiB});
    Engine engine(segments, records,
                  {io, workers, buffer_bytes, input.ConsumeBool(), input.ConsumeBool()});
    if (input.ConsumeIntegralInRange(0, 3) == 3) return quantize(input, engine), 0;
    HostSink sink(input.ConsumeBool());
    checksums = engine.run(descriptors, records, sink, [](u64, bool) { return false; });
  } catch (const std::invalid_argument&) {
    return 0;
  } catch (const ValueFault&) {  // from a part of a matrix that no panel covers
    return 0;
  } catch (const FileError& error) {
    expect(std::strstr(error.what(), "overlap"));
    return 0;
  }
  for (const Move& move : moves) move.check(source);
  const auto filled = std::count_if(records.begin(), records.end(), std::mem_fn(&Span::size));
  expect(checksums.size() == static_cast<size_t>(filled));
  for (const Checksum& sum : checksums) {
    const Span record = records.at(sum.record);
    expect(sum.crc == crc32_z(0, &source.at(record.begin), record.size()));
  }
  return 0;
}
