#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace matmux::csv {

struct Record {
  std::size_t line = 0;
  std::vector<std::string> fields;  ///< without the blanks around them
};

/// Reads records one at a time: RFC 4180, with any of the usual line ends.
class Reader {
 public:
  Reader(std::string_view text, char separator);

  /// Skips records with nothing in them. False at the end.
  bool next(Record& record);

 private:
  std::string field();

  std::string_view rest_;
  char separator_;
  std::size_t line_ = 1;
};

/// Text as one field, that neither a CSV reader nor a spreadsheet takes for more than text.
std::string quote(std::string_view text);

}  // namespace matmux::csv
