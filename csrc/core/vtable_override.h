// Redirects some virtual methods of one of torch's objects to other functions.
//
// torch has one slot each for a device's allocator, a memory listener and autograd's engine, and
// putting another object there would not work: storages keep using the allocator that made them,
// torch.profiler casts the listener to its own class, and Python calls its engine directly. So the
// object stays, and its vtable pointer is changed to a modified copy of its vtable. This file is
// the only one that relies on the layout of vtables and of pointers to methods, which the Itanium
// C++ ABI specifies.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

namespace flopsx {

// Set once any override has failed its self-check. Some events are then not seen.
inline std::atomic<bool> any_override_failed{false};

// Overrides methods in objects of one class derived from Base, and has to outlive those objects.
template <class Base>
class VtableOverride {
 public:
  struct Replacement {
    template <class Signature, class Result, class... Arguments>
    Replacement(Signature Base::* method, Result (*function)(Base*, Arguments...))
        : slot(is_virtual(method) ? slot_of(method) : kSlots),
          function(reinterpret_cast<void*>(function)) {
      // A parameter that the function lacks would reach the original method as garbage.
      static_assert(std::is_same_v<Signature, Result(Arguments...)> ||
                        std::is_same_v<Signature, Result(Arguments...) const>,
                    "torch has changed the signature of a method that flopsx overrides");
    }

    std::size_t slot;
    void* function;
  };

  // Makes `object` call the replacements, and returns whether it does.
  //
  // The first call builds the vtable and checks it: every method must be virtual and lie within the
  // copy, and `trial` must confirm that a real call reaches a replacement. After a failure, the
  // object has its own vtable, and later calls do nothing. Later calls after a success only apply
  // the same vtable, and refuse an object of another class.
  bool install(
      Base& object, std::initializer_list<Replacement> replacements,
      bool (*trial)(Base&) = [](Base&) { return true; }) {
    const bool is_first = !original_.load();
    if (is_first) build(table_of(object).load(), replacements);
    if (is_valid_ && serves(object)) {
      table_of(object).store(table());
      if (!is_first || passes(trial, object)) return true;
      is_valid_ = false;
      uninstall(object);
    }
    any_override_failed = true;
    return false;
  }

  void uninstall(Base& object) const {
    if (table_of(object).load() == table()) table_of(object).store(original_);
  }

  // The function that `replacement` overrides. `replacement` only supplies the type.
  template <class Method, class Function>
  Function original(Method method, [[maybe_unused]] Function replacement) const {
    return reinterpret_cast<Function>(original_.load(std::memory_order_acquire)[slot_of(method)]);
  }

  // Whether `object` has the class that the first install() was called for.
  bool serves(const Base& object) const {
    const Table current = table_of(object).load();
    return current == table() || current == original_;
  }

 private:
  using Table = void* const*;
  static constexpr std::size_t kHeader = 2;  // the offset to the whole object, and its type_info
  static constexpr std::size_t kSlots = 24;  // more than any of those classes has

  // A pointer to a virtual method holds the method's offset in the vtable, and a flag that marks it
  // as virtual. The flag is the low bit of `offset` on x86, and the low bit of `adjustment` on ARM.
  struct MethodPointer {
    std::uintptr_t offset;
    std::uintptr_t adjustment;
  };

  template <class Method>
  static MethodPointer decode(Method method) {
    static_assert(sizeof(Method) == sizeof(MethodPointer));
    MethodPointer pointer;
    std::memcpy(&pointer, &method, sizeof(pointer));
    return pointer;
  }

  template <class Method>
  static bool is_virtual(Method method) {
    const auto [offset, adjustment] = decode(method);
    return offset % sizeof(void*) + adjustment == 1;
  }

  template <class Method>
  static std::size_t slot_of(Method method) {
    return decode(method).offset / sizeof(void*);
  }

  static std::atomic_ref<Table> table_of(const Base& object) {
    return std::atomic_ref(*reinterpret_cast<Table*>(const_cast<Base*>(&object)));
  }

  static bool passes(bool (*trial)(Base&), Base& object) {
    try {
      return trial(object);
    } catch (...) {
      return false;
    }
  }

  void build(Table original, std::initializer_list<Replacement> replacements) {
    copy_from(original);
    const auto fits = [](const Replacement& each) { return each.slot < kSlots; };
    if (std::ranges::all_of(replacements, fits)) {
      for (const auto& [slot, function] : replacements) copy_[kHeader + slot] = function;
      is_valid_ = true;
    }
    original_ = original;  // last, since it lets serves() give this override to other threads
  }

  // A vtable does not record its length, so this reads on into the library's other constant data.
  [[gnu::no_sanitize_address]] void copy_from(Table original) {
    const volatile auto* entries = original - kHeader;
    for (void*& entry : copy_) entry = *entries++;
  }

  Table table() const { return copy_.data() + kHeader; }

  std::atomic<Table> original_{nullptr};
  std::atomic<bool> is_valid_{false};
  std::array<void*, kHeader + kSlots> copy_{};
};

}  // namespace flopsx
