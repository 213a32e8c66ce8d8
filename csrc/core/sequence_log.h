// The backward map: which scope one thread was in when it made each autograd node.
//
// Autograd numbers a thread's nodes in order, so it is enough to log the number at which each
// change of scope happened. One thread writes; any thread may look a node up.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "core/pool.h"
#include "core/table.h"

namespace flopsx {

class SequenceLog {
 public:
  // The log keeps the last kUsualCapacity changes. While a single graph seems to fill it, it
  // doubles instead of forgetting, up to kLargestCapacity.
  static constexpr std::uint64_t kUsualCapacity = 1 << 16;
  static constexpr std::uint64_t kLargestCapacity = 1 << 21;

  SequenceLog();

  // From node number `sequence` on, nodes belong to `scope`.
  void enter(ScopeId scope, std::uint64_t sequence) {
    const std::uint64_t entry = sequence << kScopeBits | scope;
    if (sequence == last_sequence_) {
      // Relaxed: no node was made under the old value, so no reader depends on it.
      last_entry_->store(entry, std::memory_order_relaxed);
    } else {
      append(entry, sequence);
    }
  }

  // Reassigns the nodes made since the last change of scope to `scope`.
  void correct(ScopeId scope) { enter(scope, last_sequence_ == kNothingYet ? 0 : last_sequence_); }

  // A reader's cached position in one log, since most nodes have the same scope as the one before.
  class Reader {
    friend SequenceLog;
    std::uint64_t index_ = 0;
    std::uint64_t start_ = 0;
    std::uint64_t length_ = 0;  // 0 for the last entry, whose nodes are still being made
    ScopeId scope_ = kOutside;
  };

  // Returns the scope in which a node was made, or nothing if the log has forgotten the node.
  std::optional<ScopeId> find(std::uint64_t sequence, Reader& reader) const {
    if (sequence - reader.start_ < reader.length_) return reader.scope_;
    return search(sequence, reader);
  }

  // Notes that a step or a backward pass has ended, so the nodes logged so far will soon be freed.
  void settle() const {
    // Relaxed: only steers growth.
    settled_.store(size_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  }

  std::uint64_t not_before_last(std::uint64_t sequence) const {
    return last_sequence_ != kNothingYet && sequence < last_sequence_ ? last_sequence_ : sequence;
  }
  bool is_behind(std::uint64_t sequence) const { return sequence != last_sequence_; }
  bool has_nodes() const { return size_.load(std::memory_order_relaxed) > first_.load() + 1; }

  // Empties the log, so that another thread can reuse it.
  void clear();

 private:
  static constexpr std::uint64_t kNothingYet = ~std::uint64_t{0};

  // The sequence number is in the high bits and the scope in the low. Numbers compare modulo 2^40.
  using Entry = std::atomic<std::uint64_t>;

  struct Ring {
    Ring(std::uint64_t capacity, Pool& pool)
        : capacity(capacity), entries(pool.take<Entry>(capacity)) {
      std::uninitialized_default_construct_n(entries, capacity);
    }

    Entry& at(std::uint64_t index) const { return entries[index & (capacity - 1)]; }

    const std::uint64_t capacity;
    Entry* const entries;
    std::uint64_t first = 0;  // older entries were lost before this ring was made
  };

  [[gnu::noinline]] std::optional<ScopeId> search(std::uint64_t sequence, Reader& reader) const;
  [[gnu::noinline]] void append(std::uint64_t entry, std::uint64_t sequence);
  [[gnu::noinline, gnu::cold]] Ring& grow(const Ring& old, std::uint64_t size);
  std::uint64_t oldest(const Ring& ring, std::uint64_t size) const;

  std::uint64_t last_sequence_ = kNothingYet;
  Entry* last_entry_ = nullptr;
  std::atomic<Ring*> ring_;
  std::atomic<std::uint64_t> size_{0};
  std::atomic<std::uint64_t> first_{0};
  mutable std::atomic<std::uint64_t> settled_{0};
  mutable std::atomic<bool> missed_{false};
  Pool pool_;  // keeps outgrown rings too, since readers may still be using them
};

}  // namespace flopsx
