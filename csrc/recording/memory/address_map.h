// A hash table that stores values in its slots, so that finding, adding or erasing an entry touches
// one cache line. std::unordered_map touches three or four, and the cache is cold at an allocation.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>

#include "core/pool.h"

namespace flopsx {

// Keys are not 0. Adding or erasing moves the values.
template <class Value>
class AddressMap {
 public:
  static_assert(std::is_trivially_copyable_v<Value>);

  struct Slot {
    std::uint64_t key = 0;
    Value value{};
  };

  explicit AddressMap(Pool& pool) : pool_(pool) { grow(64); }

  Slot* find(std::uint64_t key) {
    Slot& slot = place_of(key);
    return slot.key ? &slot : nullptr;
  }

  // Returns the key's value and whether it is new. The caller must set a new value.
  std::pair<Value&, bool> add(std::uint64_t key) {
    if (2 * count_ >= slots_.size()) [[unlikely]]
      grow(2 * slots_.size());
    Slot& slot = place_of(key);
    const bool is_new = std::exchange(slot.key, key) == 0;
    count_ += is_new;
    return {slot.value, is_new};
  }

  // Entries that collisions pushed past the slot move back, so no tombstone is needed.
  void erase(Slot& slot) {
    std::size_t hole = &slot - slots_.data();
    for (std::size_t at = wrap(hole + 1); slots_[at].key; at = wrap(at + 1)) {
      if (wrap(at - home_of(slots_[at].key)) < wrap(at - hole)) continue;
      slots_[std::exchange(hole, at)] = slots_[at];
    }
    slots_[hole].key = 0;
    --count_;
  }

  template <class Visit>
  void drain(Visit visit) {
    for (Slot& slot : slots_) {
      if (std::exchange(slot.key, 0)) visit(slot.value);
    }
    count_ = 0;
  }

 private:
  std::size_t wrap(std::size_t index) const { return index & (slots_.size() - 1); }
  std::size_t home_of(std::uint64_t key) const { return key * 0x9e3779b97f4a7c15 >> shift_; }

  Slot& place_of(std::uint64_t key) {
    std::size_t at = home_of(key);
    while (slots_[at].key && slots_[at].key != key) at = wrap(at + 1);
    return slots_[at];
  }

  [[gnu::noinline]] void grow(std::size_t size) {
    const std::span<Slot> fresh(pool_.take<Slot>(size), size);
    std::ranges::uninitialized_value_construct(fresh);
    shift_ = 64 - std::countr_zero(size);
    for (const Slot& slot : std::exchange(slots_, fresh)) {
      if (slot.key) place_of(slot.key) = slot;
    }
  }

  std::span<Slot> slots_;
  std::size_t count_ = 0;
  int shift_ = 0;
  Pool& pool_;
};

}  // namespace flopsx
