// Computes a call's cost, and adds it to the rows of the table.
#pragma once

#include <array>

#include "core/table.h"
#include "cost/rule.h"

namespace flopsx {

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
