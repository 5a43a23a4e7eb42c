#include "matrix.hpp"

#include <sys/mman.h>

#include <cmath>
#include <cstring>

namespace lazyload {
namespace {

constexpr u64 kMatrixFields = 10, kPanelFields = 8;
constexpr u64 kMaxRowsPerBand = 1024;
constexpr u64 kMaxStageBytes = 512 * KiB;  // the codes of a usual band
// A group that is not a whole row has this many columns, so any multiple of it is a clean cut.
constexpr u64 kGroupColumns = 128;

Type scale_type(const Matrix& matrix) {
  return is_glms(matrix.code) ? Type::kFloat16 : matrix.type;
}

// The scales of one row of groups.
class Scales {
 public:
  explicit Scales(const Matrix& matrix)
      : matrix_(matrix), largest_(matrix.columns / matrix.group_columns), divisors_(size()) {}

  u64 size() const { return largest_.size(); }
  const float* divisors() const { return divisors_.data(); }

  void observe(const u8* from, Span columns) {
    const u64 count = std::min(columns.size(), matrix_.group_columns);
    kernels().largest(&largest_[columns.begin / matrix_.group_columns], matrix_.type, from,
                      columns.size() / count, count);
  }

  // Writes the scales of what was observed, and starts anew.
  void finish(u8* to) {
    const Code code = matrix_.code;
    const Type type = scale_type(matrix_);
    if (*std::max_element(largest_.begin(), largest_.end()) >= kInfinity) {
      throw ValueFault{ValueFault::kNotFinite, matrix_.tag};
    }
    u8* wide = static_cast<u8*>(std::memcpy(divisors_.data(), largest_.data(), 4 * size()));
    std::fill(largest_.begin(), largest_.end(), 0);
    for (float& each : divisors_) each /= (highest(code) - lowest(code)) / 2;
    if (!kernels().cast(type, to, Type::kFloat32, wide, size())) {
      throw ValueFault{ValueFault::kScaleOverflow, matrix_.tag};
    }
    kernels().cast(Type::kFloat32, wide, type, to, size());
    if (std::find(divisors_.begin(), divisors_.end(), 0.0f) == divisors_.end()) return;
    // GLM keeps a scale of 0, with codes of 0. The others store the type's epsilon in its place.
    const float epsilon = type == Type::kBfloat16  ? 0x1p-7f
                          : type == Type::kFloat16 ? 0x1p-10f
                                                   : 0x1p-23f;
    std::replace(divisors_.begin(), divisors_.end(), 0.0f, is_glms(code) ? INFINITY : epsilon);
    if (!is_glms(code)) kernels().cast(type, to, Type::kFloat32, wide, size());
  }

 private:
  const Matrix& matrix_;
  std::vector<u32> largest_;
  std::vector<float> divisors_;
};

// Collects results that follow each other in the destination, so that they are put at once.
class Output {
 public:
  Output(Channel& channel, u64 to, u64 nbytes) : channel_(channel), to_(to), left_bytes_(nbytes) {}

  void quantize(const Matrix& matrix, const u8* from, Span columns, const float* divisors) {
    const u64 bits = code_bits(matrix.code);
    while (!columns.empty()) {
      if (filled_bytes_ == 0) {
        stage_bytes_ = std::min(
            {left_bytes_, kMaxStageBytes, round_down(channel_.stage_bytes(), kGroupColumns)});
        stage_ = channel_.stage(stage_bytes_);
      }
      const u64 part = std::min(columns.size(), (stage_bytes_ - filled_bytes_) * 8 / bits);
      const u64 count = std::min(part, matrix.group_columns);
      kernels().quantize(matrix.code, stage_ + filled_bytes_, matrix.type, from, part / count,
                         count, divisors + columns.begin / matrix.group_columns);
      filled_bytes_ += part * bits / 8;
      from += part * float_bytes(matrix.type);
      columns.begin += part;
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

void put_in_stages(Channel& channel, const std::vector<u8>& bytes, u64 to) {
  for (u64 at = 0; at < bytes.size(); at += channel.stage_bytes()) {
    const u64 nbytes = std::min<u64>(channel.stage_bytes(), bytes.size() - at);
    u8* staged = static_cast<u8*>(std::memcpy(channel.stage(nbytes), &bytes[at], nbytes));
    channel.put(staged, {0, to + at, nbytes});
  }
}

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

void Unmap::operator()(u8* data) const { munmap(data, nbytes); }

BandMemory map_band(u64 nbytes) {
  void* data = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<u8*>(data), {nbytes}};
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
    require(left >= kMatrixFields && fields[9] <= (left - kMatrixFields) / kPanelFields,
            "the list of matrices is cut off");
    Matrix matrix{fields[0],
                  fields[1],
                  static_cast<Type>(fields[2]),
                  static_cast<Code>(fields[3]),
                  fields[4],
                  fields[5],
                  fields[6],
                  fields[7],
                  static_cast<u32>(fields[8]),
                  {}};
    const bool has_whole_groups =
        matrix.group_columns == matrix.columns ||
        (matrix.group_columns == kGroupColumns && matrix.columns % kGroupColumns == 0);
    require(fields[2] >= u64(Type::kFloat16) && fields[2] <= u64(Type::kFloat32) &&
                fields[3] <= u64(Code::kFloat8) && matrix.columns > 0 &&
                is_small(matrix.rows, matrix.columns) &&
                matrix.columns * code_bits(matrix.code) % 8 == 0 && has_whole_groups &&
                matrix.group_rows >= 1 && matrix.group_rows <= kMaxRowsPerBand,
            "a matrix can't be quantized");
    at += kMatrixFields + kPanelFields * fields[9];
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
    const u64 fitting = scratch_bytes / matrix.row_bytes();
    const u64 step =
        round_down(std::clamp<u64>(fitting, matrix.group_rows, kMaxRowsPerBand), matrix.group_rows);
    for (u64 row = 0; row < matrix.rows; row += step) {
      bands.push_back({&matrix, {row, std::min(row + step, matrix.rows)}});
    }
  }
  return bands;
}

void quantize_band(const Band& band, u64 scratch_bytes, const Gather& gather, Channel& channel) {
  const Matrix& matrix = *band.matrix;
  const u64 columns = matrix.columns, fitting = scratch_bytes / matrix.row_bytes();
  // Groups that do not fit are read twice, in parts: for their scales, and for their values.
  const u64 part_columns =
      fitting ? columns : round_down(scratch_bytes / float_bytes(matrix.type), kGroupColumns);
  Span held;
  const u8* data = nullptr;
  const auto for_each_part = [&](Span rows, auto use) {
    for (u64 row = rows.begin; row < rows.end; ++row) {
      for (u64 at = 0; at < columns; at += part_columns) {
        const Span part{at, std::min(at + part_columns, columns)};
        if (!fitting || row < held.begin || row >= held.end) {
          held = band.rows.clip({row, row + std::max<u64>(fitting, 1)});
          data = gather(held, part);
        }
        use(data + (row - held.begin) * matrix.row_bytes(), part);
      }
    }
  };

  Output output(channel, matrix.values_to + matrix.code_bytes(band.rows.begin),
                matrix.code_bytes(band.rows.size()));
  Scales scales(matrix);
  const u64 scale_bytes = scales.size() * float_bytes(scale_type(matrix));
  std::vector<u8> stored;
  for (u64 row = band.rows.begin; row < band.rows.end; row += matrix.group_rows) {
    const Span rows = band.rows.clip({row, row + matrix.group_rows});
    for_each_part(rows, [&](const u8* from, Span part) { scales.observe(from, part); });
    stored.resize(stored.size() + scale_bytes);
    scales.finish(&stored[stored.size() - scale_bytes]);
    if (!matrix.values_to) continue;
    for_each_part(rows, [&](const u8* from, Span part) {
      output.quantize(matrix, from, part, scales.divisors());
    });
  }
  const u64 offset = band.rows.begin / matrix.group_rows * scale_bytes;
  if (matrix.scales_to) put_in_stages(channel, stored, matrix.scales_to + offset);
}

void quantize_in_memory(const Matrix& matrix, const u8* from, Ring& ring) {
  quantize_band(
      {&matrix, {0, matrix.rows}}, matrix.rows * matrix.row_bytes(),
      [from](Span, Span) { return from; }, *HostSink(true).open_channel(ring));
}

}  // namespace lazyload
