// The region of each name that a program gives to `record_function`.
//
// A name may include a step or request number, and every region has rows of its own. So past one
// limit, names that differ only in their digits share a region, and past a second limit, new names
// get no region.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "core/counters.h"
#include "core/insert_only_map.h"
#include "core/scope_tree.h"

namespace flopsx {

class RangeNames {
 public:
  static constexpr std::uint64_t kMostAlike = 100;
  static constexpr std::uint64_t kMostRegions = 1000;
  static constexpr std::uint64_t kMostNames = 1 << 14;  // including names that get no region

  // `ask(name)` is called at a name's first use. It gives a site, kNoSite if the name is to be
  // ignored, or nothing if it failed.
  template <class Ask>
  SiteNumber site_of(std::string_view name, Ask ask) {
    const MapKey key{std::hash<std::string_view>()(name), 0};
    if (const SiteNumber* known = sites_.find(key)) return *known;

    const MapKey pattern_key{hash_of_pattern(name), 1};
    if (const SiteNumber* shared = sites_.find(pattern_key)) {
      return folded.add(*shared != kNoSite), *shared;
    }
    if (regions_.load() >= kMostRegions || names_.load() >= kMostNames) {
      return ignored.add(1), kNoSite;
    }
    Counter& alike = alike_.at(pattern_key);
    const bool shares = alike.load() >= kMostAlike;
    const auto site = shares ? ask(pattern_of(name)) : ask(name);
    if (!site) return kNoSite;
    alike.add(1);
    names_.add(1);
    regions_.add(*site != kNoSite);
    folded.add(shares && *site != kNoSite);
    return sites_.at(shares ? pattern_key : key, *site);
  }

  std::atomic<bool> is_on{false};
  Counter folded;
  Counter ignored;

 private:
  template <class Visit>
  static void spell_pattern(std::string_view name, Visit visit) {
    bool in_number = false;
    for (const char each : name) {
      const bool is_digit = each >= '0' && each <= '9';
      if (!is_digit || !in_number) visit(is_digit ? '#' : each);
      in_number = is_digit;
    }
  }

  static std::uint64_t hash_of_pattern(std::string_view name) {
    std::uint64_t hash = 0;
    spell_pattern(name, [&](char each) { hash = mix_bits(hash + 256 + each); });
    return hash;
  }

  static std::string pattern_of(std::string_view name) {
    std::string pattern;
    spell_pattern(name, [&](char each) { pattern += each; });
    return pattern;
  }

  InsertOnlyMap<SiteNumber> sites_{4};
  InsertOnlyMap<Counter> alike_{4};
  Counter names_;
  Counter regions_;
};

}  // namespace flopsx
