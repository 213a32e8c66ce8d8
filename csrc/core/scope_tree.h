// The tree of calling contexts. A scope is a site (a module or a region) reached from a parent
// scope.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "core/insert_only_map.h"
#include "core/table.h"

namespace flopsx {

// The Python layer numbers modules and regions from 1.
using SiteNumber = std::uint32_t;
inline constexpr SiteNumber kNoSite = 0;

struct Site {
  // `during` stands for "while the regions of the scope with this number were open". It ties
  // backward work to the regions around it.
  enum class Kind : std::uint8_t { module, region, during };

  Kind kind;
  SiteNumber number;

  bool operator==(const Site&) const = default;
  std::uint64_t pack() const { return static_cast<std::uint64_t>(kind) << 32 | number; }
};

class ScopeTree {
 public:
  // Returns the scope of `site` within `parent`. A child's id is greater than its parent's. When
  // the ids run out, work stays in the parent.
  //
  // Recursion, and modules that call each other in ever new orders, would add scopes without end.
  // So a site that is entered within itself reuses its earlier scope, and a module that
  // `has_one_place` in the model's tree drops its callers from its scope. Both keep their regions.
  [[gnu::noinline]] ScopeId child(ScopeId parent, Site site, bool has_one_place = false) {
    const ScopeId* known = ids_.find({parent, site.pack()});
    return known ? *known : new_child(parent, site, has_one_place);
  }

  bool has_child(ScopeId parent, Site site) const { return ids_.find({parent, site.pack()}); }

  ScopeId during(ScopeId scope, ScopeId regions) {
    return regions == kOutside ? scope : child(scope, {Site::Kind::during, regions});
  }

  // The scope that would have been reached had `region` never been open.
  ScopeId without(ScopeId scope, SiteNumber region);

  // Appends the path from `from` to `scope` to `onto`, and returns the resulting scope. If `scope`
  // is not within `from`, only its modules are carried over.
  ScopeId graft(ScopeId scope, ScopeId from, ScopeId onto);

  ScopeId common_ancestor(ScopeId a, ScopeId b) const;
  SiteNumber innermost_module(ScopeId scope) const;
  Site site_of(ScopeId scope) const {
    const Link* link = link_of(scope);
    return link ? link->site : Site{Site::Kind::module, kNoSite};
  }

  // The margin leaves ids for threads that pass this test at the same time.
  bool full() const { return next_.load(std::memory_order_relaxed) > (1u << kScopeBits) - 65536; }

  template <class Visit>
  void for_each(Visit visit) const {
    links_.for_each([&](const MapKey& key, const Link& link) {
      visit(static_cast<ScopeId>(key.first), link.parent, link.site);
    });
  }

 private:
  struct Link {
    ScopeId parent;
    Site site;
  };

  const Link* link_of(ScopeId scope) const { return links_.find({scope, 0}); }
  [[gnu::cold]] ScopeId new_child(ScopeId parent, Site site, bool has_one_place);
  ScopeId linked(ScopeId parent, Site site);
  ScopeId module_scope(ScopeId scope) const;
  void gather_regions(ScopeId scope, std::vector<SiteNumber>& regions) const;
  ScopeId regions_of(ScopeId scope);

  InsertOnlyMap<ScopeId> ids_{256};
  InsertOnlyMap<Link> links_{256};
  std::atomic<ScopeId> next_{kOutside + 1};
};

}  // namespace flopsx
