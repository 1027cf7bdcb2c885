#include "support/csv.hpp"

#include <algorithm>

#include "support/text.hpp"

namespace matmux::csv {
namespace {

/// A spreadsheet runs a field that starts with one of these, unless an apostrophe comes first.
bool needs_apostrophe(std::string_view text) { return text.find_first_of("=+-@'") == 0; }

}  // namespace

Reader::Reader(std::string_view text, char separator) : rest_(text), separator_(separator) {
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (rest_.starts_with(byte_order_mark)) rest_.remove_prefix(byte_order_mark.size());
}

std::string Reader::field() {
  std::string text;
  for (bool quoted = false; !rest_.empty(); rest_.remove_prefix(1)) {
    const char next = rest_.front();
    if (!quoted && (next == separator_ || next == '\r' || next == '\n')) break;
    if (quoted && rest_.starts_with("\"\"")) {
      text += '"';
      rest_.remove_prefix(1);
    } else if (next == '"' && (quoted || trim(text).empty())) {
      quoted = !quoted;
    } else {
      text += next;
      line_ += next == '\n' ? 1 : 0;
    }
  }
  const std::string_view bare = trim(text);
  return std::string(bare.starts_with('\'') && needs_apostrophe(bare.substr(1)) ? bare.substr(1) : bare);
}

bool Reader::next(Record& record) {
  while (!rest_.empty()) {
    record = {line_, {field()}};
    while (rest_.starts_with(separator_)) {
      rest_.remove_prefix(1);
      record.fields.push_back(field());
    }
    rest_.remove_prefix(rest_.starts_with("\r\n") ? 2 : std::min<std::size_t>(rest_.size(), 1));
    ++line_;
    if (std::any_of(record.fields.begin(), record.fields.end(), [](const auto& f) { return !f.empty(); }))
      return true;
  }
  return false;
}

std::string quote(std::string_view text) {
  if (!needs_apostrophe(text) && text.find_first_of(",;\t\"\r\n") == std::string_view::npos)
    return std::string(text);
  std::string quoted = needs_apostrophe(text) ? "\"'" : "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

}  // namespace matmux::csv
