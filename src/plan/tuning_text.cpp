#include "plan/tuning_text.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>

#include "support/csv.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::array<std::string_view, 10> kColumns = {"format", "device", "compiler", "dtype",  "n",
                                                       "k",      "m_min",  "m_max",    "config", "us"};

/// In the order of kColumns.
std::array<std::string, kColumns.size()> fields_of(const TuningRow& row) {
  return {fmt::to_string(TuningTable::kFormat),
          csv::quote(row.device),
          csv::quote(row.compiler),
          csv::quote(row.dtype),
          fmt::to_string(row.n),
          fmt::to_string(row.k),
          fmt::to_string(row.m_min),
          fmt::to_string(row.m_max),
          csv::quote(row.config),
          fmt::format("{:.2f}", row.microseconds)};
}

/// Finds fields by the header's names, so that columns may be moved or added.
class Header {
 public:
  /// Empty unless the first line of `text` is a header.
  static std::optional<Header> at(std::string_view text) {
    const std::string_view line = csv::first_line(text);
    if (!lowercase(line).contains("format")) return std::nullopt;
    for (const char separator : {',', ';', '\t', '|'}) {
      const Header header(line, separator);
      if (header.has("format") && header.has("config")) return Header(text, separator);
    }
    return std::nullopt;
  }

  [[nodiscard]] char separator() const { return separator_; }
  [[nodiscard]] std::string_view text() const { return text_; }
  [[nodiscard]] std::size_t position(std::string_view column) const {
    return static_cast<std::size_t>(std::ranges::find(names_, column) - names_.begin());
  }
  [[nodiscard]] bool has(std::string_view column) const { return position(column) < names_.size(); }

  [[nodiscard]] bool has_users_fields(csv::Record record) const {
    for (const std::string_view column : kColumns) record.fields[position(column)].clear();
    return !std::ranges::all_of(record.fields, &std::string::empty);
  }

  [[nodiscard]] std::string_view line_end() const {
    return text_.ends_with("\r\n") ? "\r\n" : text_.ends_with('\r') ? "\r" : "\n";
  }

  /// The user's columns are left empty.
  [[nodiscard]] std::string line_for(const TuningRow& row) const {
    const auto own = fields_of(row);
    std::vector<std::string> fields(names_.size());
    for (std::size_t i = 0; i < kColumns.size(); ++i) {
      if (has(kColumns[i])) fields[position(kColumns[i])] = own[i];
    }
    return fmt::format("{}{}", fmt::join(fields, std::string_view(&separator_, 1)), line_end());
  }

 private:
  Header(std::string_view text, char separator) : separator_(separator) {
    const csv::Record record = csv::first_record(text, separator);
    text_ = record.has_open_quote ? csv::first_line(text) : record.text;
    for (const std::string& field : record.fields)
      std::ranges::replace(names_.emplace_back(lowercase(field)), ' ', '_');
  }

  char separator_;
  std::string_view text_;
  std::vector<std::string> names_;
};

struct Place {
  std::string_view origin;
  std::size_t line;

  [[noreturn]] void refuse(std::string_view cause) const {
    fail(ErrorKind::file, "tuning table {}, line {}: {}", origin, line, cause);
  }
};

TuningRow read_row(const Header& header, const csv::Record& record, const Place& place) {
  const auto text = [&](std::string_view column) -> const std::string& {
    if (!header.has(column)) place.refuse(fmt::format("the header has no column '{}'", column));
    if (header.position(column) >= record.fields.size())
      place.refuse(fmt::format("the row ends before '{}'", column));
    return record.fields[header.position(column)];
  };
  const auto whole = [&](std::string_view column) {
    const std::int64_t number = parse_number<std::int64_t>(text(column)).value_or(-1);
    if (number < 0)
      place.refuse(
          fmt::format("{} must be a whole number in plain digits, but it is '{}'", column, text(column)));
    return number;
  };

  if (whole("format") != TuningTable::kFormat) {
    place.refuse(fmt::format("it has format {}, but this release reads format {}", text("format"),
                             TuningTable::kFormat));
  }
  std::string time = text("us");
  std::replace(time.begin(), time.end(), ',', '.');  // times are written without grouping
  const std::optional<double> microseconds = time.empty() ? 0 : parse_number<double>(time);
  if (!microseconds) place.refuse(fmt::format("us must be a number, but it is '{}'", text("us")));
  for (const std::string_view column : {"dtype", "config"}) {
    if (text(column).empty()) place.refuse(fmt::format("{} is empty", column));
  }
  if (whole("m_min") > whole("m_max"))
    place.refuse(fmt::format("m_min {} is above m_max {}", text("m_min"), text("m_max")));
  return {text("device"), text("compiler"), text("dtype"),  whole("n"),   whole("k"),
          whole("m_min"), whole("m_max"),   text("config"), *microseconds};
}

/// A quote that opens a field and is not closed in it takes in the rows that follow, up to the next quote.
bool swallows_rows(const csv::Record& record, char separator) {
  return record.has_open_quote || std::ranges::any_of(record.fields, [&](const std::string& field) {
           return csv::first_line(field) != field &&
                  std::ranges::count(field, separator) + 1 >= std::ssize(kColumns);
         });
}

/// Calls visit(lines, row, has_users_fields) for each row, and with no row for all the text between them.
/// Returns the last header, since tables may have been joined.
template <class Visit>
std::optional<Header> read_table(std::string_view text, std::string_view origin, const Visit& visit) {
  std::optional<Header> header;
  Place place{origin, 1};
  const auto take = [&](std::string_view lines, const TuningRow* row = nullptr,
                        bool has_users_fields = false) {
    visit(lines, row, has_users_fields);
    text.remove_prefix(lines.size());
    for (; !lines.empty(); ++place.line) lines.remove_prefix(csv::first_line(lines).size());
  };
  if (text.starts_with(kByteOrderMark)) {
    take(kByteOrderMark);
    place.line = 1;
  }
  const bool is_blank = trim(text).empty();
  while (!text.empty()) {
    const std::string_view line = csv::first_line(text);
    // A remark or a title is not CSV, so a quote in it means nothing.
    const bool is_remark = trim(line).starts_with('#');
    if (std::optional<Header> found = is_remark && header ? std::nullopt : Header::at(text)) {
      header = std::move(found);
      take(header->text());
    } else if (is_remark || !header) {
      take(line);
    } else if (const csv::Record record = csv::first_record(text, header->separator());
               swallows_rows(record, header->separator())) {
      place.refuse("a quote opens a field, and is not closed before the next row");
    } else if (std::ranges::all_of(record.fields, &std::string::empty) ||
               record.fields.front().starts_with('#')) {
      take(record.text);
    } else {
      const TuningRow row = read_row(*header, record, place);
      take(record.text, &row, header->has_users_fields(record));
    }
  }
  if (!header && !is_blank) {
    fail(ErrorKind::file, "tuning table {}: there is no header row '{}' in UTF-8", origin,
         fmt::join(kColumns, ","));
  }
  return header;
}

bool hides(const TuningRow& newer, const TuningRow& older) {
  return newer.n == older.n && newer.k == older.k && newer.m_min <= older.m_min &&
         older.m_max <= newer.m_max && equal_ignoring_case(newer.device, older.device) &&
         equal_ignoring_case(newer.dtype, older.dtype);
}

}  // namespace

TuningTable TuningTable::parse(std::string_view csv, std::string_view origin) {
  TuningTable table;
  read_table(csv, origin, [&](std::string_view, const TuningRow* row, bool) {
    if (row != nullptr) table.rows.push_back(*row);
  });
  return table;
}

std::string TuningTable::to_csv() const {
  std::string text = fmt::format("{}\n", fmt::join(kColumns, ","));
  for (const TuningRow& row : rows) text += fmt::format("{}\n", fmt::join(fields_of(row), ","));
  return text;
}

bool has_tuning_header(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  while (!text.empty() && !Header::at(text)) text.remove_prefix(csv::first_line(text).size());
  return !text.empty();
}

std::string with_tuning_row(std::string_view text, std::string_view origin, const TuningRow& row) {
  std::string edited;
  const std::optional<Header> header =
      read_table(text, origin, [&](std::string_view lines, const TuningRow* older, bool has_users_fields) {
        if (older == nullptr || has_users_fields || !hides(row, *older)) edited += lines;
      });
  if (header) {
    if (!edited.ends_with('\n') && !edited.ends_with('\r')) edited += header->line_end();
    edited += header->line_for(row);
  } else {
    edited = TuningTable{{row}}.to_csv();
  }
  TuningTable::parse(edited, origin);
  return edited;
}

}  // namespace matmux
