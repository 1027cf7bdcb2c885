#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "matmux/device.hpp"
#include "matmux/problem.hpp"

namespace matmux {

/// The config that was fastest at M = m_min..m_max. It is a hint: one that cannot serve a call is passed
/// over.
struct TuningRow {
  std::string device;
  std::string compiler;
  std::string dtype;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t m_min = 0;
  std::int64_t m_max = 0;
  std::string config;
  double microseconds = 0;

  /// What `dtype` holds: the input's type, and whatever else changes the main loop, as in "e4m3-block" or
  /// "e4m3-fast_accum". A row of a kind that this release does not know covers no problem, and is kept.
  static std::string kind_of(const Problem& problem);

  [[nodiscard]] bool covers(const Problem& problem, const Device& on) const;

  bool operator==(const TuningRow&) const = default;
};

/// Where rows overlap, the later one wins.
struct TuningTable {
  static constexpr int kFormat = 1;

  std::vector<TuningRow> rows;

  /// The rows that ship with the library.
  static const TuningTable& built_in();

  /// `origin` names the text in errors.
  static TuningTable parse(std::string_view csv, std::string_view origin);
  static TuningTable load(const std::filesystem::path& path);

  /// Adds a row to the file, in place of those that it covers entirely. Every other line stays as it is, with
  /// any columns of the user's. The file is whole at every moment.
  static void record(const std::filesystem::path& path, const TuningRow& row);

  [[nodiscard]] std::string to_csv() const;
};

}  // namespace matmux
