// A cache of op calls that have been counted before. A step repeats the one before it, so most
// calls need no formula: they only add one call and their ticks here. The costs are multiplied by
// the number of calls when the table is read.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <utility>

#include "core/clock.h"
#include "core/insert_only_map.h"
#include "core/table.h"

namespace flopsx {

class Repeats {
 public:
  // What one call adds to a row.
  struct Part {
    Row* row = nullptr;
    std::uint64_t bytes = 0;
    std::uint64_t other_flops = 0;
    std::uint64_t macs = 0;
    std::uint64_t masked_macs = 0;
  };

  struct Repeat {
    Repeat(const Part& part, const Part* recomputed, std::uint8_t mask)
        : mask(mask), part(part), recomputed(recomputed) {}

    // Only one thread adds, which spares it two locked instructions. Relaxed: a total publishes no
    // other memory.
    void add(Tick elapsed) {
      calls.store(calls.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
      ticks.store(ticks.load(std::memory_order_relaxed) + elapsed, std::memory_order_relaxed);
    }

    std::atomic<std::uint64_t> calls{0};
    std::atomic<Tick> ticks{0};
    const std::uint8_t mask;
    const Part part;
    const Part* const recomputed;
    std::uint64_t settled_calls = 0;
    Tick settled_ticks = 0;
  };

  using Cursor = InsertOnlyMap<Repeat>::Cursor;

  // `signature` is a hash of all that a formula can see of the call. Each thread has its own
  // entries.
  Repeat* find(const Key& key, std::uint64_t signature, std::uint32_t thread,
               Cursor& cursor) const {
    return known_.find({key.pack(), signature + thread}, cursor);
  }

  [[gnu::noinline]] void remember(const Key& key, std::uint64_t signature, std::uint32_t thread,
                                  const Part& part, const Part& recomputed, std::uint8_t mask) {
    if (part.row->repeats_known.load() >= kMostForRow * std::min(thread + 1, kMostThreads)) return;
    part.row->repeats_known.add(1);
    const Part* kept = recomputed.row ? known_.pool().make<Part>(recomputed) : nullptr;
    known_.at({key.pack(), signature + thread}, part, kept, mask);
  }

  // Moves what has been added since the last time into the rows. Safe while other threads add.
  void settle() const {
    const std::lock_guard lock(settling_);
    known_.for_each([](const MapKey&, Repeat& repeat) {
      const auto increase = [](const std::atomic<std::uint64_t>& total, std::uint64_t& settled) {
        const std::uint64_t now = total.load(std::memory_order_relaxed);
        return now - std::exchange(settled, now);
      };
      const std::uint64_t calls = increase(repeat.calls, repeat.settled_calls);
      const Tick ticks = increase(repeat.ticks, repeat.settled_ticks);
      if (!calls && !ticks) return;
      repeat.part.row->calls.add(calls);
      repeat.part.row->host_ticks.add(ticks);
      add(repeat.part, calls);
      if (repeat.recomputed) add(*repeat.recomputed, calls);
    });
  }

 private:
  // Bounds the memory for sizes that never repeat, as in a decode loop.
  static constexpr std::uint64_t kMostForRow = 12;
  static constexpr std::uint32_t kMostThreads = 16;

  static void add(const Part& part, Count calls) {
    part.row->bytes.add(calls * part.bytes);
    part.row->other_flops.add(calls * part.other_flops);
    part.row->macs.add(calls * part.macs);
    part.row->masked_macs.add(calls * part.masked_macs);
  }

  InsertOnlyMap<Repeat> known_{512};
  mutable std::mutex settling_;
};

}  // namespace flopsx
