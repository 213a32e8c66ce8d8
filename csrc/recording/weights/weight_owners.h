// Finds the child that owns a weight, when a module multiplies by it without calling that child.
//
// A weight is identified by the address of its tensor, which is never dereferenced. A custom
// autograd Function also multiplies by copies of a weight, and computes its gradient. Only the
// shape identifies those.
#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "core/insert_only_map.h"
#include "core/scope_tree.h"

namespace flopsx {

class WeightOwners {
 public:
  struct Shape {
    std::int64_t rows, columns;
  };

  // Parents come before their children, and the first owner of a tied weight stays.
  void add(std::uintptr_t weight, std::int64_t elements, SiteNumber owner,
           std::span<const SiteNumber> above) {
    owners_.at({weight, owner}, Owner{kNoSite, elements});
    for (const SiteNumber user : above) {
      owners_.at({weight, user}, Owner{owner, elements});
      owners_.at({0, user}, Owner{});
    }
  }

  bool has_any_below(SiteNumber user) const { return owners_.find({0, user}); }

  // Gives kNoSite for the user's own weight, and nothing for an unknown tensor. The size tells a
  // weight from a later tensor that has been given its address.
  std::optional<SiteNumber> owner_below(SiteNumber user, std::uintptr_t weight,
                                        std::int64_t elements) const {
    const Owner* owner = owners_.find({weight, user});
    return owner && owner->elements == elements ? std::optional(owner->site) : std::nullopt;
  }

  // Notes that a Function in `user` has used a weight of `owner`. A shape that the weights of two
  // owners have identifies neither. Relaxed: these values publish no other memory.
  void add_shape(SiteNumber user, Shape shape, SiteNumber owner) {
    std::atomic<SiteNumber>& known = by_shape_.at(key_of(user, shape), owner);
    if (known.load(std::memory_order_relaxed) != owner) {
      known.store(kNoSite, std::memory_order_relaxed);
    }
    if (owner != kNoSite && !has_shapes()) has_shapes_.store(true, std::memory_order_relaxed);
  }

  bool has_shapes() const { return has_shapes_.load(std::memory_order_relaxed); }

  // The shape may be that of the transposed weight.
  SiteNumber owner_by_shape(SiteNumber user, Shape shape) const {
    const auto* known = by_shape_.find(key_of(user, shape));
    if (!known) known = by_shape_.find(key_of(user, {shape.columns, shape.rows}));
    return known ? known->load(std::memory_order_relaxed) : kNoSite;
  }

 private:
  struct Owner {
    SiteNumber site = kNoSite;
    std::int64_t elements = 0;
  };

  static MapKey key_of(SiteNumber user, Shape shape) {
    return {static_cast<std::uint64_t>(shape.rows) << 32 ^ shape.columns, user};
  }

  InsertOnlyMap<Owner> owners_{256};
  InsertOnlyMap<std::atomic<SiteNumber>> by_shape_{16};
  std::atomic<bool> has_shapes_{false};
};

}  // namespace flopsx
