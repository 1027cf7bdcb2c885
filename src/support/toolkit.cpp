#include "support/toolkit.hpp"

#include <dlfcn.h>

#include <filesystem>

#include "support/text.hpp"

namespace matmux {
namespace {

namespace fs = std::filesystem;

/// A wheel installs this library in site-packages/matmux/lib. Empty where it was installed otherwise.
fs::path site_packages() {
  Dl_info info{};
  if (::dladdr(reinterpret_cast<void*>(&site_packages), &info) == 0) return {};
  std::error_code ignored;
  const fs::path package = fs::canonical(info.dli_fname, ignored).parent_path().parent_path();
  return fs::exists(package / "_native.pyi", ignored) ? package.parent_path() : fs::path();
}

}  // namespace

std::vector<std::string> toolkit_locations(const std::vector<std::string>& files) {
  std::vector<std::string> locations = files;
  const auto look_in = [&](const fs::path& root, std::initializer_list<const char*> directories) {
    for (const std::string& file : files) {
      for (const char* directory : directories) {
        std::error_code ignored;
        if (!root.empty() && fs::exists(root / directory / file, ignored))
          locations.push_back(root / directory / file);
      }
    }
  };
  const auto toolkit = {"lib64", "lib"};
  // The wheels of CUDA 13 share a directory, and those of CUDA 12 have one each.
  const auto wheels = {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "nvidia/cublas/lib", "nvidia/nccl/lib"};
  look_in(environment("CUDA_HOME"), toolkit);
  look_in(site_packages(), wheels);
  look_in("/usr/local/cuda", toolkit);
  look_in(MATMUX_CUDA_ROOT, toolkit);
  look_in(MATMUX_SITE_PACKAGES, wheels);
  return locations;
}

}  // namespace matmux
