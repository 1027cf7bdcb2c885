// A tuning table as CSV. People keep titles, remarks and columns of their own in it, so a table is edited in
// place, and never written afresh from its rows.
#pragma once

#include <string>
#include <string_view>

#include "matmux/tuning.hpp"

namespace matmux {

/// Whether the text has a tuning table's header, whatever its rows are like.
bool has_tuning_header(std::string_view text);

/// The table with `row` at its end, and without the rows that this one hides, unless they hold something of
/// the user's. Throws if the table, or the result, could not be read. `origin` names the text in errors.
std::string with_tuning_row(std::string_view text, std::string_view origin, const TuningRow& row);

}  // namespace matmux
