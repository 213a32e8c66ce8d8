// A lock-free hash map whose entries never move and are never removed.
//
// A key has one bucket, a cache line of slots, in each of a chain of ever larger levels. It lives
// in the first slot along that path that was empty when it arrived. Slots only go from empty to
// full and every thread walks the same path, so a key cannot be inserted twice, and growing is just
// adding a level: nothing is copied, so no update can be lost. No thread ever waits for another.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "core/pool.h"

namespace flopsx {

struct MapKey {
  std::uint64_t first = 0;
  std::uint64_t second = 0;

  bool operator==(const MapKey&) const = default;
};

inline std::uint64_t mix_bits(std::uint64_t value) {
  __extension__ const auto product = static_cast<unsigned __int128>(value) * 0x9E3779B97F4A7C15u;
  return static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64);
}

template <class Value>
class InsertOnlyMap {
  struct Entry;

 public:
  // One thread's position in the map. A training loop asks for the same keys in the same order, too
  // far apart for them to stay in the cache. So each entry remembers the entries that were asked
  // for next: they are prefetched while the next op runs, and are tried before any bucket.
  class Cursor {
    friend InsertOnlyMap;
    Entry* last_ = nullptr;
  };

  // `buckets` is a power of two.
  explicit InsertOnlyMap(std::size_t buckets) : first_(buckets, pool_) {}

  ~InsertOnlyMap() {
    for (const Level* level = &first_; level; level = level->following()) {
      level->for_each([](Entry* entry) { std::destroy_at(entry); });
    }
  }

  // Memory for data that the values point to.
  Pool& pool() { return pool_; }

  // An entry is counted only once for_each() can visit it.
  std::uint64_t size() const { return size_.load(std::memory_order_acquire); }

  Value* find(const MapKey& key) const {
    Entry* entry = search(key);
    return entry ? &entry->value : nullptr;
  }

  Value* find(const MapKey& key, Cursor& cursor) const {
    Entry* entry = cursor.last_ ? cursor.last_->follower(key) : nullptr;
    if (!entry) [[unlikely]] {
      entry = search(key);
      if (!entry) return nullptr;
      if (cursor.last_) cursor.last_->remember(entry);
    }
    cursor.last_ = entry;
    entry->prefetch_followers();
    return &entry->value;
  }

  // The value for `key`, made from `arguments` if there is none yet.
  template <class... Arguments>
  Value& at(const MapKey& key, Arguments&&... arguments) {
    if (Value* value = find(key)) [[likely]] {
      return *value;
    }
    return insert(pool_.make<Entry>(key, std::forward<Arguments>(arguments)...));
  }

  // Visits every entry inserted before the call, and perhaps some that are inserted meanwhile.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const Level* level = &first_; level; level = level->following()) {
      level->for_each([&](Entry* entry) { visit(entry->key, entry->value); });
    }
  }

 private:
  // An entry's alignment frees the low bits of its address for a few bits of its hash, which spare
  // most of the visits to entries with other keys.
  static constexpr std::uintptr_t kTagMask = 63;
  using Slot = std::atomic<std::uintptr_t>;
  static_assert(Slot::is_always_lock_free);

  struct alignas(kTagMask + 1) Entry {
    template <class... Arguments>
    explicit Entry(const MapKey& key, Arguments&&... arguments)
        : key(key), value(std::forward<Arguments>(arguments)...) {}

    // Acquire and release: a follower is reached without going through its slot.
    Entry* follower(const MapKey& wanted) const {
      for (const auto& each : followers) {
        Entry* entry = each.load(std::memory_order_acquire);
        if (entry && entry->key == wanted) return entry;
      }
      return nullptr;
    }

    void remember(Entry* entry) {
      for (auto& each : followers) entry = each.exchange(entry, std::memory_order_acq_rel);
    }

    void prefetch_followers() const {
      for (const auto& each : followers) {
        // Relaxed: the address is only a hint to the processor.
        const auto* bytes = reinterpret_cast<const char*>(each.load(std::memory_order_relaxed));
        if (!bytes) break;
        __builtin_prefetch(bytes, /*for writing=*/1);
        if (sizeof(Entry) > 64) __builtin_prefetch(bytes + 64, 1);
      }
    }

    const MapKey key;
    std::atomic<Entry*> followers[4] = {};
    Value value;
  };

  struct alignas(64) Bucket {
    Slot slots[8] = {};
  };

  struct Level {
    Level(std::size_t size, Pool& pool) : size(size), buckets(pool.take<Bucket>(size)) {
      std::uninitialized_default_construct_n(buckets, size);
    }

    Bucket& bucket(std::uint64_t hash) const { return buckets[(hash >> 8) & (size - 1)]; }

    // Acquire: pairs with the exchange that published the level.
    Level* following() const { return next.load(std::memory_order_acquire); }

    Level* following_or_new(Pool& pool) {
      Level* level = following();
      if (level) return level;
      Level* fresh = pool.make<Level>(size * 4, pool);
      // Release publishes our empty buckets; acquire reads the buckets of a thread that won the
      // race.
      return next.compare_exchange_strong(level, fresh, std::memory_order_acq_rel) ? fresh : level;
    }

    template <class Visit>
    void for_each(Visit visit) const {
      for (std::size_t index = 0; index < size; ++index) {
        for (const Slot& slot : buckets[index].slots) {
          // Acquire: as in search().
          const std::uintptr_t held = slot.load(std::memory_order_acquire);
          if (held == 0) break;
          visit(entry_of(held));
        }
      }
    }

    const std::size_t size;
    Bucket* const buckets;
    std::atomic<Level*> next{nullptr};
  };

  static std::uint64_t hash_of(const MapKey& key) {
    return mix_bits(mix_bits(key.first) + key.second);
  }

  static Entry* entry_of(std::uintptr_t held) { return reinterpret_cast<Entry*>(held & ~kTagMask); }

  static bool holds(std::uintptr_t held, std::uint64_t hash, const MapKey& key) {
    return ((held ^ hash) & kTagMask) == 0 && entry_of(held)->key == key;
  }

  [[gnu::noinline]] Entry* search(const MapKey& key) const {
    const std::uint64_t hash = hash_of(key);
    for (const Level* level = &first_; level; level = level->following()) {
      for (const Slot& slot : level->bucket(hash).slots) {
        // Acquire: pairs with the exchange that published the entry.
        const std::uintptr_t held = slot.load(std::memory_order_acquire);
        if (held == 0) return nullptr;
        if (holds(held, hash, key)) return entry_of(held);
      }
    }
    return nullptr;
  }

  [[gnu::noinline]] Value& insert(Entry* entry) {
    const std::uint64_t hash = hash_of(entry->key);
    const std::uintptr_t ours = reinterpret_cast<std::uintptr_t>(entry) | (hash & kTagMask);
    for (Level* level = &first_;; level = level->following_or_new(pool_)) {
      for (Slot& slot : level->bucket(hash).slots) {
        std::uintptr_t held = 0;
        // Release publishes our entry; acquire reads the entry that is already in the slot.
        if (slot.compare_exchange_strong(held, ours, std::memory_order_acq_rel)) {
          size_.fetch_add(1, std::memory_order_release);
          return entry->value;
        }
        if (holds(held, hash, entry->key)) {
          std::destroy_at(entry);
          return entry_of(held)->value;
        }
      }
    }
  }

  Pool pool_;
  Level first_;
  std::atomic<std::uint64_t> size_{0};
};

}  // namespace flopsx
