#pragma once

#include <algorithm>
#include <filesystem>
#include <string>

#include "plan/tuning_text.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"

namespace matmux::cli {

/// A CSV file of times, which is saved again as it grows. It replaces an earlier report, but never a tuning
/// table.
class ReportFile {
 public:
  /// With an empty path, nothing is saved. `table` is one that the command is about to write.
  ReportFile(std::filesystem::path path, std::string header, const std::filesystem::path& table = {})
      : path_(std::move(path)), text_(std::move(header)) {
    if (path_.empty()) return;
    if (!table.empty() && resolved(path_) == resolved(table)) refuse();
    require_no_table();
  }

  void add(const std::string& lines) { text_ += lines; }

  void save() const {
    if (path_.empty()) return;
    require_no_table();
    write_atomically(path_, {text_}, Keep::as_document);
  }

 private:
  static std::filesystem::path resolved(const std::filesystem::path& path) {
    return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  }

  [[noreturn]] void refuse() const {
    fail(ErrorKind::file, "cannot write the times to {}: it is a tuning table, which would be lost",
         path_.string());
  }

  void require_no_table() const {
    if (std::error_code error; !std::filesystem::is_regular_file(path_, error)) return;
    const InputFile file(path_);
    if (has_tuning_header(file.read(0, std::min<std::uint64_t>(file.size(), 1 << 20), "its start"))) refuse();
  }

  std::filesystem::path path_;
  std::string text_;
};

}  // namespace matmux::cli
