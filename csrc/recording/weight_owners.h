// Finds the child that owns a weight, when a module multiplies by it without calling that child.
//
// A weight is identified by the address of its tensor, which is never dereferenced.
#pragma once

#include <cstdint>
#include <span>

#include "core/insert_only_map.h"
#include "core/scope_tree.h"

namespace flopsx {

class WeightOwners {
 public:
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

  // The size tells a weight from a later tensor that has been given its address.
  SiteNumber owner_below(SiteNumber user, std::uintptr_t weight, std::int64_t elements) const {
    const Owner* owner = owners_.find({weight, user});
    return owner && owner->elements == elements ? owner->site : kNoSite;
  }

 private:
  struct Owner {
    SiteNumber site = kNoSite;
    std::int64_t elements = 0;
  };

  InsertOnlyMap<Owner> owners_{256};
};

}  // namespace flopsx
