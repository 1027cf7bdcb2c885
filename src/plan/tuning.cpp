#include "matmux/tuning.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "support/csv.hpp"
#include "support/embedded.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace matmux {
namespace {

constexpr std::array<std::string_view, 10> kColumns = {"format", "device", "compiler", "dtype",  "n",
                                                       "k",      "m_min",  "m_max",    "config", "us"};

/// Finds fields by the header's names, so that columns may be moved or added.
class Header {
 public:
  explicit Header(const csv::Record& record) {
    for (const std::string& field : record.fields) {
      std::string name = lowercase(field);
      std::replace(name.begin(), name.end(), ' ', '_');
      names_.push_back(name);
    }
  }

  [[nodiscard]] std::size_t size() const { return names_.size(); }
  [[nodiscard]] std::size_t position(std::string_view column) const {
    return static_cast<std::size_t>(std::find(names_.begin(), names_.end(), column) - names_.begin());
  }
  [[nodiscard]] bool has(std::string_view column) const { return position(column) < size(); }
  [[nodiscard]] bool is_ours() const { return has("format") && has("config"); }

 private:
  std::vector<std::string> names_;
};

TuningRow read_row(const Header& header, const csv::Record& record, std::string_view origin) {
  const auto refuse = [&](std::string_view cause) {
    fail(ErrorKind::file, "tuning table {}, line {}: {}", origin, record.line, cause);
  };
  const auto text = [&](std::string_view column) -> const std::string& {
    if (!header.has(column)) refuse(fmt::format("the header has no column '{}'", column));
    if (header.position(column) >= record.fields.size())
      refuse(fmt::format("the row ends before '{}'", column));
    return record.fields[header.position(column)];
  };
  const auto whole = [&](std::string_view column) {
    const std::int64_t number = parse_number<std::int64_t>(text(column)).value_or(-1);
    if (number < 0)
      refuse(fmt::format("{} must be a whole number in plain digits, but it is '{}'", column, text(column)));
    return number;
  };

  if (whole("format") != TuningTable::kFormat) {
    refuse(fmt::format("it has format {}, but this release reads format {}", text("format"),
                       TuningTable::kFormat));
  }
  std::string time = text("us");
  std::replace(time.begin(), time.end(), ',', '.');  // times are written without grouping
  const std::optional<double> microseconds = time.empty() ? 0 : parse_number<double>(time);
  if (!microseconds) refuse(fmt::format("us must be a number, but it is '{}'", text("us")));
  for (const std::string_view column : {"device", "dtype", "config"}) {
    if (text(column).empty()) refuse(fmt::format("{} is empty", column));
  }
  if (whole("m_min") > whole("m_max"))
    refuse(fmt::format("m_min {} is above m_max {}", text("m_min"), text("m_max")));
  return {text("device"), text("compiler"), text("dtype"),  whole("n"),   whole("k"),
          whole("m_min"), whole("m_max"),   text("config"), *microseconds};
}

/// The type that runs the same instructions at the same rate.
DType twin_of(DType type) {
  switch (type) {
    case DType::e5m2: return DType::e4m3;
    case DType::f16: return DType::bf16;
    default: return type;
  }
}

}  // namespace

std::string TuningRow::kind_of(const Problem& problem) {
  std::string kind(name_of(problem.a.type));
  if (problem.block_scaled()) kind += "-block";
  if (problem.mainloop().fast_accum) kind += "-fast_accum";
  return kind;
}

bool TuningRow::covers(const Problem& p, const Device& on) const {
  if (n != p.n || k != p.k || p.m < m_min || m_max < p.m || !equal_ignoring_case(device, on.name))
    return false;
  Problem twin = p;
  twin.a.type = twin_of(p.a.type);
  twin.b.type = twin_of(p.b.type);
  return equal_ignoring_case(dtype, kind_of(p)) || equal_ignoring_case(dtype, kind_of(twin));
}

TuningTable TuningTable::parse(std::string_view csv, std::string_view origin) {
  for (const char separator : {',', ';', '\t', '|'}) {
    csv::Reader reader(csv, separator);
    // Whatever stands above the header is a title.
    for (csv::Record record; reader.next(record);) {
      const Header header(record);
      if (!header.is_ours()) continue;
      TuningTable table;
      while (reader.next(record)) {
        const bool is_row = !record.fields.front().starts_with('#') && !Header(record).is_ours();
        if (is_row) table.rows.push_back(read_row(header, record, origin));
      }
      return table;
    }
  }
  if (trim(csv).empty()) return {};
  fail(ErrorKind::file, "tuning table {}: there is no header row '{}' in UTF-8", origin,
       fmt::join(kColumns, ","));
}

std::string TuningTable::to_csv() const {
  std::string text = fmt::format("{}\n", fmt::join(kColumns, ","));
  for (const TuningRow& row : rows) {
    text += fmt::format("{},{},{},{},{},{},{},{},{},{:.2f}\n", kFormat, csv::quote(row.device),
                        csv::quote(row.compiler), csv::quote(row.dtype), row.n, row.k, row.m_min, row.m_max,
                        csv::quote(row.config), row.microseconds);
  }
  return text;
}

const TuningTable& TuningTable::built_in() {
  static const TuningTable table = [] {
    TuningTable all;
    for (const EmbeddedFile& file : embedded_tuning_tables()) {
      const TuningTable part = parse(file.text, file.name);
      all.rows.insert(all.rows.end(), part.rows.begin(), part.rows.end());
    }
    return all;
  }();
  return table;
}

}  // namespace matmux
