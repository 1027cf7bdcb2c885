#include "verify/mirrored_matrix.hpp"

#include <algorithm>
#include <cstring>

namespace matmux::verify {

MirroredMatrix::MirroredMatrix(const Context& context, DType type, std::int64_t rows, std::int64_t cols,
                               const Placement& placement, std::int64_t guard_bytes)
    : context_(context) {
  const std::int64_t size = size_of(type);
  const std::int64_t lines = placement.transposed ? cols : rows;
  const std::int64_t length = placement.transposed ? rows : cols;
  const std::int64_t pitch =
      round_up(length * placement.step, placement.packed ? 1 : 16 / size) + placement.padding;
  const View by_lines{nullptr, type, lines, length, placement.reversed ? -pitch : pitch, placement.step};
  shape_ = placement.transposed ? by_lines.transposed() : by_lines;
  const std::int64_t lines_before = placement.reversed && lines > 0 ? lines - 1 : 0;
  origin_ = guard_bytes + (placement.offset + lines_before * pitch) * size;
  bytes_.resize(2 * guard_bytes + (placement.offset + lines * pitch) * size);
  buffer_ = context_.allocate(bytes_.size());
  poison();
}

View MirroredMatrix::at(void* allocation) const {
  View placed = shape_;
  placed.data = static_cast<unsigned char*>(allocation) + origin_;
  return placed;
}

void MirroredMatrix::fill(const std::function<float(std::int64_t, std::int64_t)>& value) {
  std::vector<float> values(shape_.rows * shape_.cols);
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = value(i / shape_.cols, i % shape_.cols);
  convert(host(), view(values.data(), shape_.rows, shape_.cols));
  context_.upload(buffer_.get(), bytes_.data(), bytes_.size());
}

void MirroredMatrix::poison() {
  std::fill(bytes_.begin(), bytes_.end(), kPoison);
  context_.upload(buffer_.get(), bytes_.data(), bytes_.size());
}

void MirroredMatrix::download() {
  context_.synchronize();
  context_.download(bytes_.data(), buffer_.get(), bytes_.size());
}

bool MirroredMatrix::surroundings_intact() const {
  std::vector<unsigned char> rest = bytes_;
  const View elements = at(rest.data());
  for (std::int64_t row = 0; row < elements.rows; ++row) {
    for (std::int64_t col = 0; col < elements.cols; ++col) {
      std::memset(elements.address(row, col), kPoison, size_of(elements.type));
    }
  }
  return std::all_of(rest.begin(), rest.end(), [](unsigned char byte) { return byte == kPoison; });
}

}  // namespace matmux::verify
