// The tag that a launch carries through CUPTI, and the tickets that map a tag back to its launcher.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>

#include "core/pool.h"
#include "device/time_source.h"

namespace flopsx {

struct Tag {
  enum class Kind : std::uint8_t {
    unobserved,  // the work of a compiler, or of flopsx
    place,       // `value` is a scope and a phase
    ticket,      // `value` is a thread's index and the number of one of its tickets
  };
  static constexpr unsigned kThreadBits = 10;

  std::uint32_t source;  // 12 bits, which tell this profile from those just before it
  std::uint32_t period;  // 8 bits
  Kind kind;
  std::uint64_t value;  // 42 bits

  std::uint64_t pack() const {
    using Word = std::uint64_t;
    return Word{source & 0xFFF} << 52 | Word{period & 0xFF} << 44 | static_cast<Word>(kind) << 42 |
           value;
  }

  static Tag unpack(std::uint64_t word) {
    return {static_cast<std::uint32_t>(word >> 52), static_cast<std::uint32_t>(word >> 44 & 0xFF),
            static_cast<Kind>(word >> 42 & 3), word & ((std::uint64_t{1} << 42) - 1)};
  }
};

inline std::uint32_t pack_place(const Launcher& launcher) {
  return launcher.scope << 3 | static_cast<std::uint32_t>(launcher.phase) << 1 |
         launcher.communicates;
}

inline Launcher unpack_place(std::uint64_t word, Row* row) {
  return {static_cast<ScopeId>(word >> 3), static_cast<Phase>(word >> 1 & 3), row, (word & 1) != 0};
}

// A ring of one thread's latest launchers. An op's row is only known when the op ends, so its
// kernels carry the number of a ticket, which gets the row later. The launching thread writes, and
// CUPTI's thread reads.
class Tickets {
 public:
  static constexpr std::uint32_t kCapacity = 1 << 17;

  struct Ticket {
    Launcher launcher;
    Row* idle_account;
    const GraphNodes* nodes;
    bool is_open;
  };

  // The pages are zero, and cost nothing until they are touched.
  Tickets() : slots_(pool_.take<Slot>(kCapacity)) {}

  std::uint32_t issue(const Ticket& ticket) {
    if (++last_ == 0) ++last_;
    Slot& slot = slots_[last_ % kCapacity];
    // All stores release, so a reader that sees any new field also sees that the old number is
    // gone.
    store(slot.number, 0u);
    store(slot.place, pack_place(ticket.launcher) | (ticket.is_open ? kOpen : 0));
    store(slot.row, ticket.launcher.row);
    store(slot.idle_account, ticket.idle_account);
    store(slot.nodes, ticket.nodes);
    store(slot.number, last_);
    return last_;
  }

  // A null `row` leaves the op's kernels to be listed by name.
  void close(std::uint32_t number, Row* row) {
    Slot& slot = slots_[number % kCapacity];
    if (load(slot.number) != number) return;
    store(slot.row, row);
    store(slot.place, load(slot.place) & ~kOpen);
  }

  // Returns nothing once a later ticket has overwritten this one.
  std::optional<Ticket> find(std::uint32_t number) const {
    Slot& slot = slots_[number % kCapacity];
    if (load(slot.number) != number) return std::nullopt;
    const std::uint32_t place = load(slot.place);
    const Ticket ticket{unpack_place(place & ~kOpen, load(slot.row)), load(slot.idle_account),
                        load(slot.nodes), (place & kOpen) != 0};
    return load(slot.number) == number ? std::optional(ticket) : std::nullopt;
  }

 private:
  static constexpr std::uint32_t kOpen = 1u << 31;

  struct Slot {
    std::uint32_t number;
    std::uint32_t place;
    Row* row;
    Row* idle_account;
    const GraphNodes* nodes;
  };

  template <class T>
  static void store(T& field, T value) {
    std::atomic_ref(field).store(value, std::memory_order_release);
  }

  template <class T>
  static T load(T& field) {
    return std::atomic_ref(field).load(std::memory_order_acquire);
  }

  Pool pool_;
  Slot* const slots_;
  std::uint32_t last_ = 0;
};

}  // namespace flopsx
