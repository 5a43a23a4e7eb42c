#include "matrix.hpp"

#include <cmath>
#include <cstring>

namespace lazyload {
namespace {

constexpr u64 kMatrixFields = 8, kPanelFields = 8;
constexpr u64 kMaxRowsPerBand = 1024;  // their scales fit any stage

struct Scale {
  u8 half[2];
  float divisor;
};

Scale scale_for(const Matrix& matrix, u32 largest_bits) {
  if (largest_bits >= kInfinity) throw ValueFault{ValueFault::kNotFinite, matrix.tag};
  Scale scale;
  u8* wide = reinterpret_cast<u8*>(&scale.divisor);
  std::memcpy(wide, &largest_bits, 4);
  scale.divisor /= matrix.bits == 8 ? 127.0f : 7.0f;
  if (!scalar_kernels().cast(Type::kFloat16, scale.half, Type::kFloat32, wide, 1)) {
    throw ValueFault{ValueFault::kScaleOverflow, matrix.tag};
  }
  scalar_kernels().cast(Type::kFloat32, wide, Type::kFloat16, scale.half, 1);
  if (scale.divisor == 0) scale.divisor = INFINITY;
  return scale;
}

// Collects results that follow each other in the destination, so that they are put at once.
class Output {
 public:
  Output(Channel& channel, u64 to, u64 nbytes) : channel_(channel), to_(to), left_bytes_(nbytes) {}

  void quantize(const Matrix& matrix, const u8* from, u64 count, float divisor) {
    while (count > 0) {
      if (filled_bytes_ == 0) {
        stage_bytes_ = std::min(left_bytes_, channel_.stage_bytes());
        stage_ = channel_.stage(stage_bytes_);
      }
      const u64 part = std::min(count, (stage_bytes_ - filled_bytes_) * 8 / matrix.bits);
      kernels().quantize(matrix.bits, stage_ + filled_bytes_, matrix.type, from, part, divisor);
      filled_bytes_ += part * matrix.bits / 8;
      from += part * float_bytes(matrix.type);
      count -= part;
      if (filled_bytes_ < stage_bytes_) continue;
      channel_.put(stage_, {0, to_, stage_bytes_});
      to_ += stage_bytes_;
      left_bytes_ -= stage_bytes_;
      filled_bytes_ = 0;
    }
  }

 private:
  Channel& channel_;
  u64 to_, left_bytes_;
  u8* stage_ = nullptr;
  u64 stage_bytes_ = 0, filled_bytes_ = 0;
};

}  // namespace

std::vector<Copy> Matrix::copies(Span some_rows, Span some_columns, u8* to,
                                 u64 source_bytes) const {
  const u64 element_bytes = float_bytes(type), pitch = some_columns.size() * element_bytes;
  const u64 address = reinterpret_cast<u64>(to);
  std::vector<Copy> found;
  for (const Panel& panel : panels) {
    const Span r = panel.rows.clip(some_rows), c = panel.columns.clip(some_columns);
    if (r.empty() || c.empty()) continue;
    Copy copy{panel.from + (r.begin - panel.rows.begin) * panel.row_stride +
                  (c.begin - panel.columns.begin) * panel.column_stride,
              address + (r.begin - some_rows.begin) * pitch +
                  (c.begin - some_columns.begin) * element_bytes,
              panel.transform.from_bytes,
              {},
              panel.transform};
    for (const Axis axis : {Axis{c.size(), panel.column_stride, element_bytes, 0},
                            Axis{r.size(), panel.row_stride, pitch, 0}}) {
      if (copy.axes.empty() && axis.from_stride == copy.run &&
          axis.to_stride == copy.transform.scaled(copy.run)) {
        copy.run *= axis.count;
      } else {
        copy.axes.push_back(axis);
      }
    }
    copy.normalize(source_bytes, {address, address + some_rows.size() * pitch});
    found.push_back(std::move(copy));
  }
  return found;
}

std::vector<Matrix> decode_matrices(const std::vector<u64>& descriptors) {
  for (const u64 field : descriptors)
    require(field < kMaxAddress, "a matrix has a value out of range");
  const auto is_small = [](u64 a, u64 b) {
    return static_cast<__uint128_t>(a) * b < kMaxAddress / 8;
  };
  std::vector<Matrix> matrices;
  for (size_t at = 0; at < descriptors.size();) {
    const u64* fields = &descriptors[at];
    const u64 left = descriptors.size() - at;
    require(left >= kMatrixFields && fields[7] <= (left - kMatrixFields) / kPanelFields,
            "the list of matrices is cut off");
    require(fields[2] >= u64(Type::kFloat16) && fields[2] <= u64(Type::kFloat32) &&
                (fields[3] == 8 || fields[3] == 4) && fields[1] > 0 &&
                is_small(fields[0], fields[1]) && fields[1] * fields[3] % 8 == 0,
            "a matrix can't be quantized");
    Matrix matrix{fields[0], fields[1], static_cast<Type>(fields[2]), static_cast<int>(fields[3]),
                  fields[4], fields[5], static_cast<u32>(fields[6]),  {}};
    at += kMatrixFields + kPanelFields * fields[7];
    for (fields += kMatrixFields; fields < descriptors.data() + at; fields += kPanelFields) {
      const Panel panel{fields[0],
                        {fields[1], fields[1] + fields[2]},
                        {fields[3], fields[3] + fields[4]},
                        fields[5],
                        fields[6],
                        Transform::decode(fields[7])};
      require(panel.transform.to == matrix.type && is_small(fields[2], fields[5]) &&
                  is_small(fields[4], fields[6]),
              "a panel does not suit its matrix");
      matrix.panels.push_back(panel);
    }
    matrices.push_back(std::move(matrix));
  }
  return matrices;
}

std::vector<Band> cut_into_bands(const std::vector<Matrix>& matrices, u64 scratch_bytes) {
  std::vector<Band> bands;
  for (const Matrix& matrix : matrices) {
    const u64 fitting = scratch_bytes / (matrix.columns * float_bytes(matrix.type));
    const u64 step = std::clamp<u64>(fitting, 1, kMaxRowsPerBand);
    for (u64 row = 0; row < matrix.rows; row += step) {
      bands.push_back({&matrix, {row, std::min(row + step, matrix.rows)}});
    }
  }
  return bands;
}

void quantize_band(const Band& band, u64 scratch_bytes, const Gather& gather, Channel& channel) {
  const Matrix& matrix = *band.matrix;
  const u64 columns = matrix.columns, packed_bytes = columns * matrix.bits / 8;
  const u64 capacity = scratch_bytes / float_bytes(matrix.type);
  Output output(channel, matrix.values_to + band.rows.begin * packed_bytes,
                band.rows.size() * packed_bytes);
  u8 scales[2 * kMaxRowsPerBand];
  // A row that does not fit is read twice: for its scale, and for its values.
  const u8* row = columns <= capacity ? gather(band.rows, {0, columns}) : nullptr;
  const auto for_each_part = [&](auto use) {
    for (u64 at = 0; at < columns; at += capacity) {
      const Span part{at, std::min(at + capacity, columns)};
      use(row ? row : gather(band.rows, part), part.size());
    }
  };
  for (u64 n = 0; n < band.rows.size(); ++n) {
    u32 largest = 0;
    for_each_part([&](const u8* from, u64 count) {
      largest = std::max(largest, kernels().largest(matrix.type, from, count));
    });
    const Scale scale = scale_for(matrix, largest);
    std::memcpy(scales + 2 * n, scale.half, 2);
    if (matrix.values_to) {
      for_each_part(
          [&](const u8* from, u64 count) { output.quantize(matrix, from, count, scale.divisor); });
    }
    if (row) row += columns * float_bytes(matrix.type);
  }
  if (matrix.scales_to) {
    const u64 nbytes = 2 * band.rows.size();
    u8* staged = static_cast<u8*>(std::memcpy(channel.stage(nbytes), scales, nbytes));
    channel.put(staged, {0, matrix.scales_to + 2 * band.rows.begin, nbytes});
  }
}

}  // namespace lazyload
