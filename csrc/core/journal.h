// A lock-free queue from one writer to one reader. Its chunks form a ring, which grows to hold the
// largest backlog, up to a limit. Past the limit, entries are counted and dropped.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/pool.h"

namespace flopsx {

template <class Entry>
class Journal {
 public:
  static constexpr std::uint64_t kChunk = 256;
  static constexpr std::uint64_t kCapacity = 1 << 18;

  Journal() : writing_(pool_.take<Chunk>(1)), reading_(writing_) {
    writing_->next = writing_;
    writing_->end = kChunk;
  }

  void add(const Entry& entry) {
    const std::uint64_t index = written_.load(std::memory_order_relaxed);
    if (index == writing_->end && !turn(index)) [[unlikely]] {
      return;
    }
    writing_->entries[index % kChunk] = entry;
    // Release: publishes the entry, and the link to its chunk.
    written_.store(index + 1, std::memory_order_release);
  }

  // Calls take(first, last) on each run of unread entries. Returns the number of entries that were
  // dropped since the last call.
  template <class Take>
  std::uint64_t drain(Take take) {
    const std::uint64_t end = written_.load(std::memory_order_acquire);
    for (std::uint64_t index = read_.load(std::memory_order_relaxed); index < end;) {
      if (index == reading_->end) reading_ = reading_->next;
      const std::uint64_t count = std::min(end, reading_->end) - index;
      const Entry* first = reading_->entries + index % kChunk;
      take(first, first + count);
      index += count;
    }
    // Release: hands the chunks before the present one back to the writer.
    read_.store(end, std::memory_order_release);
    return dropped_.load(std::memory_order_relaxed) ? dropped_.exchange(0) : 0;
  }

 private:
  struct Chunk {
    Chunk* next;
    std::uint64_t end;  // one past the index of the chunk's last entry
    Entry entries[kChunk];
  };

  [[gnu::noinline]] bool turn(std::uint64_t index) {
    Chunk* next = writing_->next;
    if (read_.load(std::memory_order_acquire) <= next->end) {
      if (chunks_ > kCapacity / kChunk) return ++dropped_, false;
      ++chunks_;
      Chunk* fresh = pool_.take<Chunk>(1);
      fresh->next = next;
      next = writing_->next = fresh;
    }
    next->end = index + kChunk;
    writing_ = next;
    return true;
  }

  Pool pool_;
  Chunk* writing_;
  std::atomic<std::uint64_t> written_{0};
  std::uint64_t chunks_ = 1;
  Chunk* reading_;
  std::atomic<std::uint64_t> read_{0};
  std::atomic<std::uint64_t> dropped_{0};
};

}  // namespace flopsx
