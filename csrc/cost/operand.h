// An op's argument or result as a formula sees it: shapes and plain values, never tensor data.
#pragma once

#include <cstdint>
#include <span>
#include <stdexcept>

#include "core/wide_counter.h"

namespace flopsx::cost {

// Thrown when a formula cannot give the cost of a call. The call is then listed as uncounted.
struct Uncountable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Sizes = std::span<const std::int64_t>;

inline Count product(Sizes sizes) {
  Count result = 1;
  for (const std::int64_t size : sizes) result *= static_cast<std::uint64_t>(size);
  return result;
}

struct Operand {
  enum class Kind : std::uint8_t { none, tensor, integer, boolean, real, dtype, text, list, other };

  // A sparse tensor has its dense sizes, and the number of its stored values in `numel`. A nested
  // tensor has `parts` rows of `rank` sizes. With an unknown layout, the sizes cannot be read.
  enum class Layout : std::uint8_t { dense, sparse, nested, unknown };

  Kind kind = Kind::none;
  Layout layout = Layout::dense;
  std::uint8_t dtype = 0;
  bool floating : 1 = false;
  bool complex : 1 = false;  // also set for a complex scalar, and for a list with a complex item
  bool is_mask : 1 = false;
  bool two_per_byte : 1 = false;  // fp4: the last dimension counts bytes
  // For an object that packs weight matrices out of reach: the bytes of each of their elements.
  std::uint8_t packed_width : 2 = 0;
  std::uint32_t rank = 0;  // also the length of a list or a text
  union {
    const std::int64_t* dims;
    const Operand* items;
    const char* text;
    std::int64_t integer = 0;
    double real;
  };
  std::uint64_t numel = 0;
  std::uint64_t bytes = 0;  // a broadcast dimension counts once
  std::uint64_t parts = 0;

  bool is_tensor() const { return kind == Kind::tensor; }
  bool is_sparse() const { return layout == Layout::sparse; }
  bool is_nested() const { return layout == Layout::nested; }

  Sizes sizes() const {
    if (!is_tensor() || layout >= Layout::nested) throw Uncountable("the operand has no sizes");
    return {dims, rank};
  }

  // Negative dimensions count from the end.
  Count size(std::int64_t dim) const {
    const Sizes all = sizes();
    const auto index = static_cast<std::size_t>(dim < 0 ? dim + rank : dim);
    if (index >= all.size()) throw Uncountable("no such dimension");
    return static_cast<std::uint64_t>(all[index]);
  }

  // The product of all sizes but the last `trailing`.
  Count leading(std::uint32_t trailing) const {
    if (rank < trailing) throw Uncountable("too few dimensions");
    return product(sizes().first(rank - trailing));
  }

  // The number of elements of a tensor, or of all the tensors in a list.
  Count elements() const {
    Count total = is_tensor() ? numel : 0;
    for (const Operand& item : list()) total += item.numel;
    return total;
  }

  Count bytes_per_element() const { return numel == 0 ? 0 : bytes / numel; }

  std::span<const Operand> list() const {
    if (kind != Kind::list) return {};
    return {items, rank};
  }

  const Operand& item(std::size_t index) const {
    if (index >= list().size()) throw Uncountable("no such item");
    return items[index];
  }

  Count count() const {
    if (kind != Kind::integer || integer < 0)
      throw Uncountable("the operand is not a non-negative integer");
    return static_cast<std::uint64_t>(integer);
  }

  // False for zero, false and an absent argument.
  bool is_set() const {
    if (kind == Kind::real) return real != 0;
    if (kind == Kind::integer || kind == Kind::boolean) return integer != 0;
    return kind != Kind::none;
  }

  // One component of a nested tensor, as a dense one.
  Operand part(std::uint64_t index) const {
    if (!is_nested() || index >= parts) throw Uncountable("no such component");
    Operand dense = *this;
    dense.layout = Layout::dense;
    dense.dims = dims + index * rank;
    dense.numel = static_cast<std::uint64_t>(product(dense.sizes()));
    return dense;
  }
};

}  // namespace flopsx::cost
