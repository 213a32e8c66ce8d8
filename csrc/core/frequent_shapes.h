// Finds the most frequent shapes among those of a key that have no row, in a few words of memory.
#pragma once

#include <atomic>
#include <cstdint>

namespace flopsx {

// The Misra-Gries summary. Races are tolerated, since a lost vote only delays a shape's row.
class FrequentShapes {
 public:
  // Returns true, and frees the shape's slot, once the shape leads the others by `lead` calls.
  bool vote(std::uint64_t hash, std::uint64_t lead) {
    Slot* free = nullptr;
    for (Slot& slot : slots_) {
      const std::uint64_t votes = slot.votes.load(std::memory_order_relaxed);
      if (votes == 0) {
        free = &slot;
      } else if (slot.hash.load(std::memory_order_relaxed) == hash) {
        slot.votes.store(votes + 1 < lead ? votes + 1 : 0, std::memory_order_relaxed);
        return votes + 1 >= lead;
      }
    }
    if (free) {
      free->hash.store(hash, std::memory_order_relaxed);
      free->votes.store(1, std::memory_order_relaxed);
      return false;
    }
    for (Slot& slot : slots_) {
      const std::uint64_t votes = slot.votes.load(std::memory_order_relaxed);
      if (votes) slot.votes.store(votes - 1, std::memory_order_relaxed);
    }
    return false;
  }

 private:
  struct Slot {
    std::atomic<std::uint64_t> hash{0};
    std::atomic<std::uint64_t> votes{0};
  };

  Slot slots_[12];
};

}  // namespace flopsx
