// The scores that a causal mask or a sliding window keeps: a band along one diagonal.
#pragma once

#include <algorithm>
#include <optional>

#include "core/wide_counter.h"

namespace flopsx::cost {

// Where the diagonal is anchored, which matters when queries and keys differ in number.
enum class Corner { top_left, bottom_right };

struct Band {
  Corner corner;

  // How many keys a query sees on each side of the diagonal. Empty: all of them.
  std::optional<Count> before, after;

  // If not zero, a query only sees the keys of its own chunk of this many positions.
  Count chunk = 0;

  bool masks() const { return before || after || chunk; }

  Count kept(Count queries, Count keys) const {
    if (!chunk) return kept_in_block(queries, keys);
    const Count first = keys - std::min(keys, queries);  // the position of the first query
    Count scores = 0;
    for (Count start = first - first % chunk; start < keys; start += chunk) {
      const Count end = std::min(start + chunk, keys);
      scores += kept_in_block(end - std::max(start, first), end - start);
    }
    return scores;
  }

  Count kept_in_block(Count queries, Count keys) const {
    __extension__ using Signed = __int128;
    const auto rows = static_cast<Signed>(queries), columns = static_cast<Signed>(keys);
    // The sum of min(t, keys) for t from 1 to n.
    const auto staircase = [&](Signed n) {
      const Signed rising = std::clamp<Signed>(n, 0, columns);
      return rising * (rising + 1) / 2 + std::max<Signed>(n - columns, 0) * columns;
    };
    // The scores whose key's index is at most their query's plus `shift`.
    const auto up_to = [&](Signed shift) { return staircase(rows + shift) - staircase(shift); };
    const Signed diagonal = corner == Corner::top_left ? 0 : columns - rows;
    const Signed upper = after ? up_to(diagonal + static_cast<Signed>(*after)) : rows * columns;
    const Signed lower = before ? up_to(diagonal - static_cast<Signed>(*before) - 1) : 0;
    return static_cast<Count>(upper - lower);
  }
};

}  // namespace flopsx::cost
