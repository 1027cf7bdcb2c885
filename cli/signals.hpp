#pragma once

namespace matmux::cli {

/// Makes Ctrl-C, SIGTERM and a hang-up remove the temporary files before they end the program. Call it before
/// any other thread starts.
void clean_up_on_signals();

}  // namespace matmux::cli
