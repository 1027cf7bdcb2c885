#include "matmux/tuning.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

constexpr std::uint64_t kLargestTable = std::uint64_t{64} << 20;

bool hides(const TuningRow& newer, const TuningRow& older) {
  return newer.n == older.n && newer.k == older.k && newer.m_min <= older.m_min &&
         older.m_max <= newer.m_max && equal_ignoring_case(newer.device, older.device) &&
         equal_ignoring_case(newer.dtype, older.dtype);
}

}  // namespace

TuningTable TuningTable::load(const std::filesystem::path& path) {
  const InputFile file(path);
  if (file.size() > kLargestTable) {
    fail(ErrorKind::file, "tuning table {}: the limit is 64 MiB, but it has {} bytes", file.name(),
         file.size());
  }
  return parse(file.read(0, file.size(), "the table"), file.name());
}

void TuningTable::record(const std::filesystem::path& path, const TuningRow& row) {
  const DirectoryLock lock(path);
  std::error_code error;
  TuningTable table = std::filesystem::exists(path, error) ? load(path) : TuningTable{};
  std::erase_if(table.rows, [&](const TuningRow& older) { return hides(row, older); });
  table.rows.push_back(row);
  write_atomically(path, {table.to_csv()}, Keep::as_document);
}

}  // namespace matmux
