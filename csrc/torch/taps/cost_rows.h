// Computes a call's cost, and adds it to the rows of the table.
#pragma once

#include <array>

#include "core/table.h"
#include "cost/rule.h"
#include "torch/taps/tap.h"

namespace flopsx {

using Operands = std::span<const cost::Operand>;

inline const cost::Operand* first_tensor(Operands operands) {
  for (const cost::Operand& operand : operands) {
    if (operand.is_tensor()) return &operand;
    if (!operand.list().empty() && operand.items[0].is_tensor()) return operand.items;
  }
  return nullptr;
}

// The tensor that gives a call its dtype: an operand for a contraction, an input for a comparison,
// and usually the result otherwise.
inline const cost::Operand* typical_tensor(const cost::Call& call, const cost::Rule* rule) {
  if (rule && (rule->shaped || (rule->of_library && call.results.empty()))) {
    return first_tensor({&call[0], 1});
  }
  const cost::Operand* result = first_tensor(call.results);
  if (result && result->floating) return result;
  const cost::Operand* argument = first_tensor(call.arguments);
  return argument && (argument->floating || !result || result->is_mask) ? argument : result;
}

inline std::uint8_t dtype_of(const cost::Operand* typical, const cost::Call& call,
                             const cost::Cost& cost) {
  if (cost.precision == cost::Precision::of_input) [[likely]] {
    return typical ? typical->dtype : kNoDtype;
  }
  constexpr auto kFloat4 = static_cast<std::uint8_t>(c10::ScalarType::Float4_e2m1fn_x2);
  return cost.precision == cost::Precision::float4 ? kFloat4 : call[1].dtype;
}

inline Count bytes_moved(const Tap& tap, Operands arguments, Operands results) {
  Count bytes = 0;
  std::uint64_t unread = tap.unread, written = tap.written_not_returned;
  if ((unread | written) == 0) [[likely]] {
    for (const cost::Operand& argument : arguments) bytes += argument.bytes;
  } else {
    for (const cost::Operand& argument : arguments) {
      bytes += argument.bytes * ((~unread & 1) + (written & 1));
      unread >>= 1;
      written >>= 1;
    }
  }
  for (const cost::Operand& result : results) bytes += result.bytes;
  return bytes;
}

// An op with complex inputs and real results has a complex value in one of its first two arguments.
inline bool may_be_complex(const cost::Operand* typical, Operands arguments) {
  if (arguments.empty()) return false;
  return (typical && typical->complex) || arguments[0].complex ||
         (arguments.size() > 1 && arguments[1].complex);
}

// Arithmetic is complex if an input is, whatever the results: eig of a real matrix is real, and abs
// of a complex number is not. Returns the tensor that the op then takes its dtype from.
[[gnu::noinline]] inline const cost::Operand* allow_for_complex(const Tap& tap, Operands arguments,
                                                                const cost::Operand* typical,
                                                                cost::Cost& cost) {
  if (cost.macs == 0 && cost.other_flops == 0) return typical;
  const cost::Operand* input = nullptr;
  bool complex = false;
  std::uint64_t unread = tap.unread;
  for (const cost::Operand& argument : arguments) {
    if (!(unread & 1)) {
      complex |= argument.complex;
      const cost::Operand* tensor = first_tensor({&argument, 1});
      if (tensor && (!input || tensor->complex > input->complex)) input = tensor;
    }
    unread >>= 1;
  }
  if (complex && !cost.in_real_arithmetic) {
    cost.macs *= 4;
    cost.other_flops *= 2;
  }
  return input && (!typical || typical->complex != complex) ? input : typical;
}

inline bool apply_rule(const cost::Rule& rule, const cost::Call& call, cost::Cost& cost) {
  try {
    rule.formula(call, cost);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// The row for a call's shapes. The first `operands` operands make up the shape that is listed.
[[gnu::noinline]] inline Row& shaped_row(Table& table, Table::Cursor& cursor, const Key& key,
                                         const cost::Call& call, unsigned operands) {
  std::array<std::int64_t, 32> shapes;
  std::size_t length = 0;
  for (unsigned index = 0; index < operands; ++index) {
    const cost::Operand& operand = call[index];
    if (!operand.is_tensor() || operand.layout >= cost::Operand::Layout::nested) continue;
    if (length + operand.rank >= shapes.size()) break;
    for (const std::int64_t size : operand.sizes()) shapes[length++] = size;
    shapes[length++] = kEndOfOperand;
  }
  return length == 0 ? table.row(key, cursor) : table.row(key, {shapes.data(), length}, cursor);
}

inline void add_cost(Row& row, const cost::Cost& cost) {
  row.bytes.add(cost.bytes);
  row.other_flops.add(cost.other_flops);
  if (cost.macs == 0) return;
  row.macs.add(cost.macs);
  row.masked_macs.add(cost.masked_macs);
}

inline cost::Cost recomputed_part(const cost::Cost& cost) {
  return {.macs = cost.recomputed_macs,
          .other_flops = cost.recomputed_flops,
          .masked_macs = cost.recomputed_masked_macs};
}

[[gnu::noinline]] inline Row& add_recomputed(Table& table, Table::Cursor& cursor, Key key,
                                             const cost::Call& call, unsigned operands,
                                             const cost::Cost& cost) {
  key.phase = Phase::recompute;
  Row& row = shaped_row(table, cursor, key, call, operands);
  add_cost(row, recomputed_part(cost));
  return row;
}

}  // namespace flopsx
