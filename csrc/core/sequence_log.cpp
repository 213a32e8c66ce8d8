#include "core/sequence_log.h"

#include <algorithm>

namespace flopsx {
namespace {

constexpr std::uint64_t kScopeMask = (std::uint64_t{1} << kScopeBits) - 1;

// How many nodes after the entry's first node `sequence` was made. Negative if it was made before.
std::int64_t distance(std::uint64_t entry, std::uint64_t sequence) {
  return static_cast<std::int64_t>((sequence << kScopeBits) - (entry & ~kScopeMask)) >> kScopeBits;
}

}  // namespace

SequenceLog::SequenceLog() { ring_ = pool_.make<Ring>(64, pool_); }

void SequenceLog::clear() {
  first_ = size_.load();
  last_sequence_ = kNothingYet;
  settle();
}

// The index of the oldest readable entry. The slot that the writer fills next does not count.
std::uint64_t SequenceLog::oldest(const Ring& ring, std::uint64_t size) const {
  return std::max({first_.load(), ring.first, size < ring.capacity ? 0 : size - ring.capacity + 1});
}

[[gnu::hot]] void SequenceLog::append(std::uint64_t entry, std::uint64_t sequence) {
  // Relaxed: this thread is the only writer of both.
  Ring* ring = ring_.load(std::memory_order_relaxed);
  const std::uint64_t size = size_.load(std::memory_order_relaxed);
  if (size + 1 - first_.load() >= ring->capacity && ring->capacity < kLargestCapacity) {
    const bool one_graph = size + 1 - settled_.load(std::memory_order_relaxed) >= ring->capacity;
    if (ring->capacity < kUsualCapacity || one_graph || missed_.load()) ring = &grow(*ring, size);
  }
  last_sequence_ = sequence;
  last_entry_ = &ring->at(size);
  // Release: a reader that sees this overwrite also sees the size that tells it so.
  last_entry_->store(entry, std::memory_order_release);
  // Release: publishes the entry, and the ring that holds it.
  size_.store(size + 1, std::memory_order_release);
}

SequenceLog::Ring& SequenceLog::grow(const Ring& old, std::uint64_t size) {
  Ring& ring = *pool_.make<Ring>(old.capacity * 2, pool_);
  ring.first = oldest(old, size);
  for (std::uint64_t index = ring.first; index < size; ++index) {
    // Relaxed: published by the store below.
    ring.at(index).store(old.at(index).load(std::memory_order_relaxed), std::memory_order_relaxed);
  }
  ring_.store(&ring, std::memory_order_release);
  missed_ = false;
  return ring;
}

[[gnu::hot]] std::optional<ScopeId> SequenceLog::search(std::uint64_t sequence,
                                                        Reader& reader) const {
  const std::uint64_t hint = reader.index_;
  for (;;) {
    // Acquire, in this order: the ring is then new enough to hold `size` entries.
    const std::uint64_t size = size_.load(std::memory_order_acquire);
    const Ring& ring = *ring_.load(std::memory_order_acquire);
    const std::uint64_t begin = oldest(ring, size);
    const auto started = [&](std::uint64_t index) {
      return distance(ring.at(index).load(std::memory_order_acquire), sequence) >= 0;
    };

    // Backward visits nodes in falling order, so the answer is at the hint or just before it.
    std::uint64_t low = begin, high = std::max(begin, size);
    for (const std::uint64_t guess : {hint, hint - 1, hint + 1}) {
      if (guess < low || guess >= high) continue;
      started(guess) ? low = guess + 1 : high = guess;
    }
    while (low < high) {
      const std::uint64_t middle = low + (high - low) / 2;
      started(middle) ? low = middle + 1 : high = middle;
    }
    const std::uint64_t entry = ring.at(low - 1).load(std::memory_order_acquire);
    const std::uint64_t next = low < size ? ring.at(low).load(std::memory_order_acquire) : entry;

    // The writer may have overwritten the entries that the answer was read from.
    const bool outgrown = ring_.load(std::memory_order_acquire) != &ring;
    const std::uint64_t held = oldest(ring, size_.load(std::memory_order_acquire));
    if (outgrown || (held != begin && low <= held)) continue;
    if (low > begin) {
      reader.index_ = low - 1;
      reader.start_ = sequence - distance(entry, sequence);
      reader.length_ = distance(entry, next >> kScopeBits);
      return reader.scope_ = static_cast<ScopeId>(entry & kScopeMask);
    }
    if (begin == first_.load()) return kOutside;  // made before the log began
    missed_ = true;
    return std::nullopt;
  }
}

}  // namespace flopsx
