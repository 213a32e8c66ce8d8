#include "core/scope_tree.h"

#include <algorithm>

namespace flopsx {

ScopeId ScopeTree::new_child(ScopeId parent, Site site, bool has_one_place) {
  // A site that is entered a second time still gets a new scope, since the first call may have come
  // from a wrapper. Only the third counts as recursion.
  const Link* innermost = nullptr;
  const Link* link = site.kind == Site::Kind::during ? nullptr : link_of(parent);
  for (; link; link = link_of(link->parent)) {
    if (link->site != site) continue;
    if (innermost) break;
    innermost = link;
  }
  if (!link && !has_one_place) return linked(parent, site);
  if (full()) return parent;

  ScopeId caller = kOutside;
  if (!has_one_place) {
    caller = module_scope(site.kind == Site::Kind::region ? parent : innermost->parent);
  }
  return ids_.at({parent, site.pack()}, linked(during(caller, regions_of(parent)), site));
}

ScopeId ScopeTree::linked(ScopeId parent, Site site) {
  const MapKey key{parent, site.pack()};
  if (const ScopeId* known = ids_.find(key)) return *known;
  if (full()) return parent;
  // Relaxed: the counter only has to hand out distinct numbers.
  const ScopeId id = next_.fetch_add(1, std::memory_order_relaxed);
  links_.at({id, 0}, Link{parent, site});
  return ids_.at(key, id);
}

ScopeId ScopeTree::module_scope(ScopeId scope) const {
  for (const Link* link; (link = link_of(scope)) && link->site.kind != Site::Kind::module;) {
    scope = link->parent;
  }
  return scope;
}

ScopeId ScopeTree::common_ancestor(ScopeId a, ScopeId b) const {
  while (a != b) {
    ScopeId& later = a > b ? a : b;
    later = link_of(later)->parent;
  }
  return a;
}

SiteNumber ScopeTree::innermost_module(ScopeId scope) const {
  const Link* link = link_of(module_scope(scope));
  return link ? link->site.number : kNoSite;
}

void ScopeTree::gather_regions(ScopeId scope, std::vector<SiteNumber>& regions) const {
  for (const Link* link = link_of(scope); link; link = link_of(link->parent)) {
    if (link->site.kind == Site::Kind::region) regions.push_back(link->site.number);
    if (link->site.kind == Site::Kind::during) gather_regions(link->site.number, regions);
  }
}

// Returns the scope that stands for the set of regions around `scope`, whatever their order.
ScopeId ScopeTree::regions_of(ScopeId scope) {
  std::vector<SiteNumber> regions;
  gather_regions(scope, regions);
  std::ranges::sort(regions);
  regions.erase(std::unique(regions.begin(), regions.end()), regions.end());
  ScopeId all = kOutside;
  for (const SiteNumber region : regions) all = linked(all, {Site::Kind::region, region});
  return all;
}

ScopeId ScopeTree::graft(ScopeId scope, ScopeId from, ScopeId onto) {
  std::vector<Site> sites;
  for (const Link* link; scope != from && (link = link_of(scope)); scope = link->parent) {
    sites.push_back(link->site);
  }
  const bool keeps_regions = scope == from;
  std::erase_if(sites, [&](Site site) {
    return site.kind == Site::Kind::during || (site.kind == Site::Kind::region && !keeps_regions);
  });
  // The modules that `onto` is already in are not entered again.
  const auto here = std::ranges::find(sites, Site{Site::Kind::module, innermost_module(onto)});
  for (auto site = std::make_reverse_iterator(here); site != sites.rend(); ++site) {
    onto = child(onto, *site);
  }
  return onto;
}

ScopeId ScopeTree::without(ScopeId scope, SiteNumber region) {
  const Link* link = link_of(scope);
  if (!link) return kOutside;
  const ScopeId parent = without(link->parent, region);
  if (link->site == Site{Site::Kind::region, region}) return parent;
  if (link->site.kind != Site::Kind::during) return child(parent, link->site);
  return during(parent, without(link->site.number, region));
}

}  // namespace flopsx
