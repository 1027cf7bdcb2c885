// What the interfaces of NVRTC and hipRTC have in common.
#pragma once

#include <vector>

#include "jit/compiler.hpp"
#include "support/embedded.hpp"

namespace matmux::jit {

/// A source's headers and flags. It points into the source.
struct ProgramText {
  std::vector<const char*> header_names, header_texts, flags;

  explicit ProgramText(const Source& source) {
    for (const EmbeddedFile& file : embedded_kernel_sources()) {
      header_names.push_back(file.name);
      header_texts.push_back(file.text);
    }
    for (const std::string& flag : source.flags) flags.push_back(flag.c_str());
  }
};

/// A program's log or binary.
template <class Program, class Status>
std::string output_of(Program program, Status (*get_size)(Program, std::size_t*),
                      Status (*get)(Program, char*)) {
  std::size_t size = 0;
  Status status = get_size(program, &size);
  std::string bytes(size, '\0');
  if (status == Status{} && size > 0) status = get(program, bytes.data());
  if (status != Status{})
    fail(ErrorKind::device, "the compiler did not give its output (error {})", static_cast<int>(status));
  return bytes;
}

}  // namespace matmux::jit
