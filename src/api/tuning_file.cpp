#include "matmux/tuning.hpp"
#include "plan/tuning_text.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"

namespace matmux {
namespace {

void check_size(const std::filesystem::path& path, std::uint64_t bytes) {
  if (bytes > std::uint64_t{64} << 20)
    fail(ErrorKind::file, "tuning table {}: the limit is 64 MiB, but it takes {} bytes", path.string(),
         bytes);
}

std::string text_of(const std::filesystem::path& path) {
  const InputFile file(path);
  check_size(path, file.size());
  return file.read(0, file.size(), "the table");
}

}  // namespace

TuningTable TuningTable::load(const std::filesystem::path& path) {
  return parse(text_of(path), path.string());
}

void TuningTable::record(const std::filesystem::path& path, const TuningRow& row) {
  const DirectoryLock lock(path);
  std::error_code error;
  const std::string text =
      with_tuning_row(std::filesystem::exists(path, error) ? text_of(path) : "", path.string(), row);
  check_size(path, text.size());
  write_atomically(path, {text}, Keep::as_document);
}

}  // namespace matmux
