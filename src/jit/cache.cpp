#include "jit/cache.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <system_error>

#include "support/embedded.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/text.hpp"

namespace matmux::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 32;
constexpr std::uint64_t kLargestEntry = std::uint64_t{64} << 20;

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string key_of(const Source& source, std::string_view compiler) {
  static const std::string headers = [] {
    std::string digests;
    for (const EmbeddedFile& file : embedded_kernel_sources())
      digests += digest(file.name) + digest(file.text);
    return digest(digests);
  }();
  std::string digests = headers + digest(compiler) + digest(source.text);
  for (const std::string& flag : source.flags) digests += digest(flag);
  return digest(digests);
}

// An entry holds a checksum (the "seal"), the compiler's remarks on slowdowns, a zero byte and the binary.
// The checksum also covers the key, so a renamed entry is rejected just as a truncated one is.
std::string seal(const std::string& key, std::string_view body) { return digest(key + digest(body)); }

std::optional<Compiled> read_entry(const fs::path& path, const std::string& key) {
  try {
    const InputFile file(path);
    if (file.writable_by_others() || file.size() > kLargestEntry) return std::nullopt;
    const std::string found_seal = file.read(0, kDigestLength, "the seal");
    const std::string body = file.read(kDigestLength, file.size() - kDigestLength, "the kernel");
    if (found_seal != seal(key, body)) return std::nullopt;
    const std::size_t end_of_text = body.find('\0');
    return Compiled{.binary = body.substr(end_of_text + 1), .slowdown = body.substr(0, end_of_text)};
  } catch (const Error&) {
    return std::nullopt;
  }
}

void write_entry(const fs::path& path, const std::string& key, const Compiled& compiled) {
  std::error_code error;  // a directory that could not be made fails the write, which says why
  if (fs::create_directories(path.parent_path(), error)) {
    fs::permissions(path.parent_path(), fs::perms::owner_all, error);
  }
  const std::string body = compiled.slowdown + '\0' + compiled.binary;
  write_atomically(path, {seal(key, body), body}, Keep::as_cache);
}

}  // namespace

fs::path Cache::default_directory() {
  if (fs::path chosen = environment("MATMUX_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = environment("XDG_CACHE_HOME"); caches.is_absolute()) return caches / "matmux";
  if (const fs::path home = environment("HOME"); home.is_absolute()) return home / ".cache" / "matmux";
  return {};
}

std::optional<Compiled> Cache::find(const Source& source, std::string_view compiler) const {
  const std::string key = key_of(source, compiler);
  return directory_.empty() ? std::nullopt : read_entry(directory_ / (key + ".kernel"), key);
}

Compiled Cache::get(const Source& source, const Compiler& compiler) const {
  if (directory_.empty()) return compiler.compile(source);
  const std::string key = key_of(source, compiler.identity());
  const fs::path path = directory_ / (key + ".kernel");
  if (std::optional<Compiled> cached = read_entry(path, key)) return std::move(*cached);

  Compiled compiled = compiler.compile(source);
  try {
    write_entry(path, key, compiled);
  } catch (const Error&) {
    if (saving_ == Saving::required) throw;
  }
  return compiled;
}

}  // namespace matmux::jit
