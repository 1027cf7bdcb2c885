// A stand-in for the Objective-C runtime. It rejects unknown selectors, messages to freed objects and
// autoreleases outside a pool, and fails a process that ends with an object unreleased.
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "tests/metal/stand_in/controls.hpp"
#include "tests/metal/stand_in/lane.hpp"

namespace stand_in {

using Implementation = void (*)();
using Methods = std::map<std::string_view, Implementation>;

/// Held during every message.
std::recursive_mutex& runtime_lock();

/// It starts with one reference.
class Object {
 public:
  Object();
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;

  Object* retain();
  void release();
  Object* autorelease();
  void attach(const void* key, Object* value);

  [[nodiscard]] virtual const Methods& methods() const = 0;

 protected:
  virtual ~Object();

 private:
  int references_ = 1;
  std::map<const void*, Object*> attached_;
};

bool is_alive(const Object* object);
std::size_t count_alive();

/// `object`, which must be a live T.
template <class T>
T& as(Object* object) {
  require(is_alive(object), "an object is nil or was freed");
  auto* typed = dynamic_cast<T*>(object);
  require(typed != nullptr, "an argument is of the wrong class");
  return *typed;
}

template <auto kMember>
struct Thunk;

template <class T, class Result, class... Arguments, Result (T::*kMember)(Arguments...)>
struct Thunk<kMember> {
  static Result call(Object* self, const char* /*selector*/, Arguments... arguments) {
    const std::lock_guard lock(runtime_lock());
    return (as<T>(self).*kMember)(arguments...);
  }
};

/// A member function, with the prototype of a method.
template <auto kMember>
Implementation method() {
  return reinterpret_cast<Implementation>(&Thunk<kMember>::call);
}

}  // namespace stand_in

/// Lists a class's methods, as {selector, method<&Class::member>()}.
#define STAND_IN_METHODS(...)                                       \
  [[nodiscard]] const stand_in::Methods& methods() const override { \
    static const auto& all = *new stand_in::Methods{__VA_ARGS__};   \
    return all;                                                     \
  }
