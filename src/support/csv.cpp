#include "support/csv.hpp"

#include <csv.h>

#include <memory>
#include <new>

#include "support/text.hpp"

namespace matmux::csv {
namespace {

/// A spreadsheet runs a field that starts with one of these, unless an apostrophe comes first.
bool needs_apostrophe(std::string_view text) { return text.find_first_of("=+-@'") == 0; }

struct Parsed {
  std::vector<std::string> fields;
  bool has_ended = false;
};

void on_field(void* bytes, std::size_t size, void* parsed) {
  // Text that was pasted from a web page has no-break spaces, with which a device's name would match none.
  constexpr std::string_view no_break_space = "\xC2\xA0";
  std::string field;
  for (const char letter : std::string_view(static_cast<const char*>(bytes), size)) {
    field += letter;
    if (field.ends_with(no_break_space))
      field.replace(field.size() - no_break_space.size(), no_break_space.size(), 1, ' ');
  }
  std::string_view text = trim(field);
  if (text.starts_with('\'') && needs_apostrophe(text.substr(1))) text.remove_prefix(1);
  static_cast<Parsed*>(parsed)->fields.emplace_back(text);
}

void on_end(int /*line_end*/, void* parsed) { static_cast<Parsed*>(parsed)->has_ended = true; }

}  // namespace

std::string_view first_line(std::string_view text) {
  const std::size_t end = text.find_first_of("\r\n");
  if (end == std::string_view::npos) return text;
  return text.substr(0, end + (text.substr(end).starts_with("\r\n") ? 2 : 1));
}

Record first_record(std::string_view text, char separator) {
  csv_parser parser{};
  csv_init(&parser, CSV_REPALL_NL);  // an empty line is a record too
  const std::unique_ptr<csv_parser, decltype(&csv_free)> owner(&parser, csv_free);
  csv_set_delim(&parser, separator);

  Parsed parsed;
  const auto feed = [&](std::string_view bytes) {
    if (csv_parse(&parser, bytes.data(), bytes.size(), on_field, on_end, &parsed) != bytes.size())
      throw std::bad_alloc();  // outside its strict mode, libcsv has no other error
    return bytes.size();
  };
  std::size_t length = 0;
  while (!parsed.has_ended && length < text.size()) length += feed(first_line(text.substr(length)));
  if (!parsed.has_ended) feed("\n");
  return {std::move(parsed.fields), text.substr(0, length), !parsed.has_ended};
}

std::string quote(std::string_view text) {
  if (!needs_apostrophe(text) && text.find_first_of(",;|\t\"\r\n") == std::string_view::npos)
    return std::string(text);
  const std::string field = std::string(needs_apostrophe(text) ? "'" : "").append(text);
  std::string quoted(csv_write(nullptr, 0, field.data(), field.size()), '\0');
  csv_write(quoted.data(), quoted.size(), field.data(), field.size());
  return quoted;
}

}  // namespace matmux::csv
