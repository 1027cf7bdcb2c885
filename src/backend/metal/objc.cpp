#include "backend/metal/objc.hpp"

#include "support/shared_library.hpp"

namespace matmux::metal {
namespace {

constexpr std::uintptr_t kAssociationRetain = 01401;

/// Metal links the Objective-C runtime and Foundation, so its handle finds them too.
struct Runtime {
  SharedLibrary library = open_driver("Metal", {"/System/Library/Frameworks/Metal.framework/Metal"});

  template <class Function>
  Function* find(const char* symbol) const {
    return library.find<Function>(symbol);
  }

  using Implementation = void (*)();
  Id (*copy_all_devices)() = find<Id()>("MTLCopyAllDevices");
  Id (*class_named)(const char*) = find<Id(const char*)>("objc_getClass");
  Id (*class_of)(Id) = find<Id(Id)>("object_getClass");
  const void* (*selector)(const char*) = find<const void*(const char*)>("sel_registerName");
  Implementation (*implementation)(Id, const void*) =
      find<Implementation(Id, const void*)>("class_getMethodImplementation");
  void (*associate)(Id, const void*, Id, std::uintptr_t) =
      find<void(Id, const void*, Id, std::uintptr_t)>("objc_setAssociatedObject");
  void* (*push_pool)() = find<void*()>("objc_autoreleasePoolPush");
  void (*pop_pool)(void*) = find<void(void*)>("objc_autoreleasePoolPop");
};

const Runtime& runtime() {
  static const Runtime& opened = *new Runtime;  // a static Context releases its objects at exit
  return opened;
}

}  // namespace

Method find_method(Id receiver, const char* selector) {
  const void* name = runtime().selector(selector);
  return {runtime().implementation(runtime().class_of(receiver), name), name};
}

AutoreleasePool::AutoreleasePool() : token_(runtime().push_pool()) {}
// NOLINTNEXTLINE(bugprone-exception-escape): the runtime is open by now
AutoreleasePool::~AutoreleasePool() { runtime().pop_pool(token_); }

Id class_named(const char* name) { return runtime().class_named(name); }

// MTLCreateSystemDefaultDevice gives nil to a program that has not linked Core Graphics.
Object first_gpu() {
  const AutoreleasePool pool;
  const Object all(runtime().copy_all_devices());
  return Object::retain(send<Id>(all.get(), "firstObject"));
}

void attach(Id object, Id owner) { runtime().associate(owner, object, object, kAssociationRetain); }

Id ns_string(const std::string& text) {
  return send<Id>(class_named("NSString"), "stringWithUTF8String:", text.c_str());
}

std::string string_of(Id string) {
  const char* text = send<const char*>(string, "UTF8String");
  return text != nullptr ? text : "";
}

std::string description_of(Id error) {
  return error != nullptr ? string_of(send<Id>(error, "localizedDescription")) : "it gave no reason";
}

}  // namespace matmux::metal
