#include "tests/metal/stand_in/object.hpp"

#include <set>
#include <utility>
#include <vector>

namespace stand_in {
namespace {

std::set<const Object*>& alive() {
  static auto& all = *new std::set<const Object*>;
  return all;
}

struct Pool {
  Pool* outer;
  std::vector<Object*> objects;
};

thread_local Pool* innermost_pool = nullptr;

}  // namespace

std::recursive_mutex& runtime_lock() {
  static auto& mutex = *new std::recursive_mutex;
  return mutex;
}

Object::Object() { alive().insert(this); }

Object::~Object() {
  alive().erase(this);
  for (const auto& [key, value] : attached_) value->release();
}

Object* Object::retain() {
  ++references_;
  return this;
}

void Object::release() {
  if (--references_ == 0) delete this;
}

Object* Object::autorelease() {
  require(innermost_pool != nullptr, "an object was autoreleased outside any pool");
  innermost_pool->objects.push_back(this);
  return this;
}

void Object::attach(const void* key, Object* value) {
  if (Object* old = std::exchange(attached_[key], value->retain())) old->release();
}

bool is_alive(const Object* object) { return alive().contains(object); }
std::size_t count_alive() { return alive().size(); }

extern "C" {

// A selector is its name, and an object its own class.
const char* sel_registerName(const char* name) { return name; }
Object* object_getClass(Object* object) { return object; }

Implementation class_getMethodImplementation(Object* of, const char* name) {
  const std::lock_guard lock(runtime_lock());
  const Methods& methods = as<Object>(of).methods();
  const std::string_view selector = name;
  if (selector == "retain") return method<&Object::retain>();
  if (selector == "release") return method<&Object::release>();
  if (!methods.contains(selector)) reject((std::string("unknown selector ") + name).c_str());
  return methods.at(selector);
}

void objc_setAssociatedObject(Object* owner, const void* key, Object* value, unsigned long policy) {
  const std::lock_guard lock(runtime_lock());
  require(policy == 769, "only OBJC_ASSOCIATION_RETAIN is modelled");
  as<Object>(owner).attach(key, &as<Object>(value));
}

Pool* objc_autoreleasePoolPush() { return innermost_pool = new Pool{innermost_pool, {}}; }

void objc_autoreleasePoolPop(Pool* pool) {
  const std::lock_guard lock(runtime_lock());
  require(pool == innermost_pool, "pools ended out of order");
  for (Object* object : pool->objects) as<Object>(object).release();
  innermost_pool = pool->outer;
  delete pool;
}
}

}  // namespace stand_in
