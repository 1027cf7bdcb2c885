// Metal's Objective-C interface from plain C++. The framework is opened at run time, so the build needs
// neither Apple's headers nor an Objective-C compiler.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <utility>

namespace matmux::metal {

using Id = void*;
using UInt = std::uint64_t;  ///< NSUInteger, and every enum that is used here

/// MTLSize.
struct Size {
  UInt width = 1, height = 1, depth = 1;
};

// Apple's enumerators, less their MTL.
constexpr UInt kGpuFamilyApple10 = 1010;
constexpr UInt kLanguageVersion4_0 = 4 << 16;
constexpr UInt kMathModeSafe = 0;
constexpr UInt kMathFloatingPointFunctionsPrecise = 1;
constexpr UInt kStorageModeShared = 0;
constexpr UInt kHazardTrackingModeUntracked = 1;
constexpr UInt kResourceStorageModeShared = 0;
constexpr UInt kResourceStorageModePrivate = 2 << 4;
constexpr UInt kResourceUsageRead = 1;
constexpr UInt kResourceUsageWrite = 2;
constexpr UInt kCommandBufferStatusCommitted = 2;
constexpr UInt kCommandBufferStatusCompleted = 4;
constexpr UInt kCommandBufferStatusError = 5;

struct Method {
  void (*implementation)();
  const void* selector;
};

Method find_method(Id receiver, const char* selector);

/// [receiver selector:arguments...]. The method is called through its exact prototype, as arm64 demands. A
/// message to nil gives zero.
template <class Result = void, class... Arguments>
Result send(Id receiver, const char* selector, Arguments... arguments) {
  static_assert(((sizeof(Arguments) >= sizeof(UInt)) && ...), "no method that is used here takes an int");
  if (receiver == nullptr) return Result();
  const Method method = find_method(receiver, selector);
  const auto call = reinterpret_cast<Result (*)(Id, const void*, Arguments...)>(method.implementation);
  return call(receiver, method.selector, arguments...);
}

/// One reference to an object.
class Object {
 public:
  Object() = default;
  /// Takes over the reference that a method named new... or copy... returns.
  explicit Object(Id owned) : id_(owned) {}
  static Object retain(Id borrowed) { return Object(send<Id>(borrowed, "retain")); }

  Object(const Object& other) : id_(send<Id>(other.id_, "retain")) {}
  Object(Object&& other) noexcept : id_(std::exchange(other.id_, nullptr)) {}
  Object& operator=(Object other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Object() { send(id_, "release"); }  // NOLINT(bugprone-exception-escape): the runtime is open by now

  [[nodiscard]] Id get() const { return id_; }
  explicit operator bool() const { return id_ != nullptr; }

 private:
  Id id_ = nullptr;
};

/// An autorelease pool. An object that any other method returns lives until the innermost pool ends. A C++
/// thread has no pool unless it makes one.
class AutoreleasePool {
 public:
  AutoreleasePool();
  AutoreleasePool(const AutoreleasePool&) = delete;
  AutoreleasePool& operator=(const AutoreleasePool&) = delete;
  ~AutoreleasePool();

 private:
  void* token_;
};

Id class_named(const char* name);

/// Nil if the machine has no GPU.
Object first_gpu();

/// Retains `object` for as long as `owner` lives.
void attach(Id object, Id owner);

/// Nil unless `text` is UTF-8.
Id ns_string(const std::string& text);
std::string string_of(Id string);
std::string description_of(Id error);

}  // namespace matmux::metal
