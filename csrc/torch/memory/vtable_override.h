// Sends some virtual calls on one of torch's objects to other functions.
//
// torch has one place for a device's allocator and one for a listener, and a second one in either
// would not do: storages go on using the allocator that made them, and torch.profiler casts the
// listener to its own class. So the object stays, and gets a copy of its table of virtual
// functions, laid out as the Itanium C++ ABI says.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace flopsx::memory {

// Serves the objects of one class, and has to outlive them.
template <class Base>
class VtableOverride {
 public:
  explicit VtableOverride(const Base& object) : original_(table_of(object).load()) { copy_table(); }

  template <class Method, class Result, class... Arguments>
  void replace(Method method, Result (*function)(Base*, Arguments...)) {
    copy_[kHeader + index_of(method)] = reinterpret_cast<void*>(function);
  }

  // What `replacement` stands in for.
  template <class Method, class Function>
  Function original(Method method, [[maybe_unused]] Function replacement) const {
    return reinterpret_cast<Function>(original_[index_of(method)]);
  }

  bool is_applied_to(const Base& object) const { return table_of(object).load() == table(); }
  bool serves(const Base& object) const {
    return is_applied_to(object) || table_of(object).load() == original_;
  }

  void apply(Base& object) const { table_of(object).store(table()); }
  void undo(Base& object) const {
    if (is_applied_to(object)) table_of(object).store(original_);
  }

 private:
  using Table = void* const*;
  static constexpr std::size_t kHeader = 2;  // the offset to the whole object, and its type

  static std::atomic_ref<Table> table_of(const Base& object) {
    return std::atomic_ref(*reinterpret_cast<Table*>(const_cast<Base*>(&object)));
  }

  template <class Method>
  static std::size_t index_of(Method method) {
    std::uintptr_t offset = 0;  // plus one, on some processors
    std::memcpy(&offset, &method, sizeof(offset));
    return offset / sizeof(void*);
  }

  // A table does not say how long it is. What follows it is the library's other constant data.
  [[gnu::no_sanitize_address]] void copy_table() {
    const volatile auto* entries = original_ - kHeader;
    for (void*& entry : copy_) entry = *entries++;
  }

  Table table() const { return copy_.data() + kHeader; }

  const Table original_;
  std::array<void*, kHeader + 24> copy_;
};

}  // namespace flopsx::memory
