#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <vector>

#include "support/absent_device.hpp"
#include "support/fail.hpp"

namespace matmux {

/// A vendor's library, opened at run time so that one build works with and without it. It is never closed:
/// such libraries register exit handlers.
class SharedLibrary {
 public:
  /// Opens the first of `files` that exists.
  SharedLibrary(std::string_view title, const std::vector<std::string>& files) : title_(title) {
    std::string first_error;
    for (const std::string& file : files) {
      handle_ = ::dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
      if (handle_ != nullptr) return;
      if (first_error.empty()) first_error = ::dlerror();
    }
    fail(ErrorKind::device, "{} was not found ({})", title, first_error);
  }

  template <class Function>
  Function* find(const char* symbol) const {
    void* address = ::dlsym(handle_, symbol);
    if (address == nullptr) fail(ErrorKind::device, "{} is too old: it lacks {}", title_, symbol);
    return reinterpret_cast<Function*>(address);
  }

  /// The file that defines `symbol`, as the loader found it.
  [[nodiscard]] std::filesystem::path file_of(const char* symbol) const {
    Dl_info info{};
    ::dladdr(find<void>(symbol), &info);
    return info.dli_fname;
  }

 private:
  std::string title_;
  void* handle_ = nullptr;
};

/// Opens the library without which there can be no GPU of some vendor.
inline SharedLibrary open_driver(std::string_view title, const std::vector<std::string>& files) {
  try {
    return {title, files};
  } catch (const Error& error) {
    throw AbsentDevice(error.what());
  }
}

}  // namespace matmux

#define MATMUX_QUOTE(token) #token

/// Declares a member, named and typed as the vendor's function, from the SharedLibrary member `library`.
/// The quoting is indirect because vendors' headers rename functions to versioned symbols with macros.
#define MATMUX_IMPORT(function) \
  decltype(::function)* function = library.find<decltype(::function)>(MATMUX_QUOTE(function))
