// A cache of op calls that have been counted before. A step repeats the one before it, so most
// calls need no formula: they only add one call and their ticks here. The costs are multiplied by
// the number of calls when the table is read.
#pragma once

#include <atomic>
#include <cstdint>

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

    // Relaxed: a total publishes no other memory.
    void add(Tick elapsed) {
      calls.fetch_add(1, std::memory_order_relaxed);
      ticks.fetch_add(elapsed, std::memory_order_relaxed);
    }

    std::atomic<std::uint64_t> calls{0};
    std::atomic<Tick> ticks{0};
    const std::uint8_t mask;
    const Part part;
    const Part* const recomputed;
  };

  using Cursor = InsertOnlyMap<Repeat>::Cursor;

  // `signature` is a hash of all that a formula can see of the call.
  Repeat* find(const Key& key, std::uint64_t signature, Cursor& cursor) const {
    return known_.find({key.pack(), signature}, cursor);
  }

  [[gnu::noinline]] void remember(const Key& key, std::uint64_t signature, const Part& part,
                                  const Part& recomputed, std::uint8_t mask) {
    if (part.row->repeats_known.load() >= kMostForRow) return;
    part.row->repeats_known.add(1);
    const Part* kept = recomputed.row ? known_.pool().make<Part>(recomputed) : nullptr;
    known_.at({key.pack(), signature}, part, kept, mask);
  }

  // Moves what has been added since the last time into the rows. Safe while other threads add.
  void settle() const {
    known_.for_each([](const MapKey&, Repeat& repeat) {
      if (!repeat.calls.load(std::memory_order_relaxed) &&
          !repeat.ticks.load(std::memory_order_relaxed))
        return;
      const std::uint64_t calls = repeat.calls.exchange(0, std::memory_order_relaxed);
      repeat.part.row->calls.add(calls);
      repeat.part.row->host_ticks.add(repeat.ticks.exchange(0, std::memory_order_relaxed));
      add(repeat.part, calls);
      if (repeat.recomputed) add(*repeat.recomputed, calls);
    });
  }

 private:
  // Bounds the memory for sizes that never repeat, as in a decode loop.
  static constexpr std::uint64_t kMostForRow = 12;

  static void add(const Part& part, Count calls) {
    part.row->bytes.add(calls * part.bytes);
    part.row->other_flops.add(calls * part.other_flops);
    part.row->macs.add(calls * part.macs);
    part.row->masked_macs.add(calls * part.masked_macs);
  }

  InsertOnlyMap<Repeat> known_{512};
};

}  // namespace flopsx
