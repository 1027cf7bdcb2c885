// CSV by libcsv, one record at a time, so that a caller can treat some lines as remarks.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace matmux::csv {

/// The first line of `text`, with its line end, which may be LF, CRLF or CR.
std::string_view first_line(std::string_view text);

struct Record {
  std::vector<std::string> fields;  ///< without the blanks around them
  std::string_view text;            ///< the lines that it takes: several, if a quoted field has line ends
  bool has_open_quote = false;      ///< the text ended inside a quoted field
};

Record first_record(std::string_view text, char separator);

/// Text as one field, that neither a CSV reader nor a spreadsheet takes for more than text.
std::string quote(std::string_view text);

}  // namespace matmux::csv
