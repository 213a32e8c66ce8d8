#include "core/scope_tree.h"

#include <random>

#include "check.h"

using namespace flopsx;

namespace {

// The number of scopes after `descents` random descents through three modules and two regions.
std::size_t scopes_after(int descents) {
  ScopeTree tree;
  std::minstd_rand random;
  for (int descent = 0; descent < descents; ++descent) {
    ScopeId scope = kOutside;
    for (int depth = 0; depth < 30; ++depth) {
      const auto module = static_cast<SiteNumber>(1 + random() % 3);
      scope = tree.child(scope, {Site::Kind::module, module}, /*has_one_place=*/true);
      CHECK(tree.innermost_module(scope) == module);
      scope = tree.child(scope, {Site::Kind::region, static_cast<SiteNumber>(1 + random() % 2)});
    }
  }
  std::size_t count = 0;
  tree.for_each([&](ScopeId, ScopeId, Site) { ++count; });
  return count;
}

}  // namespace

TEST(calls_in_random_order_stop_adding_scopes) { CHECK(scopes_after(4000) == scopes_after(1000)); }

TEST(a_region_can_be_taken_out_of_a_scope) {
  ScopeTree tree;
  const Site module{Site::Kind::module, 1}, kept{Site::Kind::region, 1};
  const ScopeId excluded = tree.child(kOutside, {Site::Kind::region, 2});
  const ScopeId within = tree.child(tree.during(tree.child(kOutside, kept), excluded), module);
  CHECK(tree.without(within, 2) == tree.child(tree.child(kOutside, kept), module));
}
