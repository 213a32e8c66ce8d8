// How ops get their cost: a rule gives a formula the arguments that it names, whatever their order
// in an overload's schema. The rules themselves stand in one file for each family of ops.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cost/operand.h"

namespace flopsx::cost {

// The kind of work that an op does. Findings, predictions and `Op.family` are based on it.
enum class Family : std::uint8_t {
  product,
  convolution,
  attention,
  transformer_layer,
  recurrent,
  normalization,
  softmax,
  loss,
  pointwise,
  dropout,
  random,
  reduction,
  sort,
  indexing,
  copy,
  fill,
  resampling,
  linalg,
  optimizer,
};

// The name that Python sees.
const char* name_of(Family family);

// Whether an attention call has a mask. Work that an unknown mask removes is missing from
// `masked_macs`.
enum class Mask : std::uint8_t { none, known, unknown };

// What gives a product its dtype, and so the peak that it is held against. A library may pass fp4
// values as bytes, or quantize its input to the weight's dtype within the call.
enum class Precision : std::uint8_t { of_input, of_weight, float4 };

struct Cost {
  Count macs = 0;
  Count other_flops = 0;
  Count bytes = 0;  // preset to the inputs read once plus the outputs written once
  Count masked_macs = 0;
  Count recomputed_macs = 0;  // forward work that a fused backward op does again
  Count recomputed_flops = 0;
  Count recomputed_masked_macs = 0;
  bool upper_bound = false;         // the exact figure depends on values in device memory
  bool lacks_lengths = false;       // the formula would have used `Call::lengths`
  bool in_real_arithmetic = false;  // the formula has allowed for complex operands itself
  Mask mask = Mask::none;
  Precision precision = Precision::of_input;
};

// Of operands with so many `bytes`, only `used` parts in `total` are read or written.
inline void subtract_unused(Cost& cost, Count bytes, Count used, Count total) {
  if (total != 0 && used >= total) return;
  cost.bytes -= std::min(cost.bytes, bytes - (total ? bytes * used / total : 0));
}

inline constexpr std::size_t kMostOperands = 20;
inline constexpr std::uint8_t kAbsent = 0xFF;

// For each operand that a rule names, its position in one overload's schema.
using Binding = std::array<std::uint8_t, kMostOperands>;

// The values of the tensors that a rule names in `lengths`. An absent tensor has an empty span.
inline constexpr std::size_t kMostLengths = 6;
using Lengths = std::array<Sizes, kMostLengths>;

struct Call {
  // Operands are in the order in which the rule names them. A missing one is Kind::none.
  const Operand& operator[](std::size_t index) const {
    return binding[index] < arguments.size() ? arguments[binding[index]] : kNone;
  }

  const Operand& result(std::size_t index = 0) const {
    return index < results.size() ? results[index] : kNone;
  }

  static constexpr Operand kNone{};

  std::span<const Operand> arguments;
  std::span<const Operand> results;
  const Binding& binding;
  unsigned factor;  // the rule's constant: for most, the FLOPs for each element
  bool in_place;
  const Lengths* lengths = nullptr;  // null if they could not be read
};

using Formula = void (*)(const Call&, Cost&);

// Lists of names are separated by spaces. An op's name has no overload and covers its in-place
// form, and its namespace is aten unless it says otherwise.
struct Rule {
  Formula formula = nullptr;  // null: the op has no tap, and any ops that it calls are counted

  // "a|b" takes whichever the schema has, a number is a position, and "a?" may be missing.
  std::string_view operands = {};
  unsigned factor = 1;

  // For a contraction: how many leading operands make up the shape that it is listed under.
  unsigned shaped = 0;

  // Arguments that only give a shape, or are overwritten: their bytes are not read.
  std::string_view unread = {};

  // Small integer tensors whose values the formula uses, if they can be read.
  std::string_view lengths = {};

  // On other devices the op calls inner ops, which are counted instead.
  bool only_on_meta = false;

  // The op does the work of several modules, so no single weight identifies its owner.
  bool spans_modules = false;

  // Other libraries mark arguments as mutable that their kernels only read, so their marks are
  // ignored. Each argument of theirs moves once, and these are both read and written.
  std::string_view updated = {};

  // Rules::add() sets these two.
  bool of_library = false;
  Family family = Family::pointwise;
};

// The rule of a matrix multiplication or a convolution, which is listed under its two operands.
inline Rule contraction(Formula formula, std::string_view operands, unsigned fused_steps = 0) {
  return {formula, operands, fused_steps, 2};
}

class Rules {
 public:
  static const Rules& builtin();

  // Without a family, the ops get the default family of the file that registers them.
  void add(std::string_view ops, const Rule& rule) { add(default_family_, ops, rule); }
  void add(Family family, std::string_view ops, Rule rule);

  // Takes a full name such as "aten::add_". Null if the op is unknown.
  const Rule* find(std::string_view op) const;

 private:
  std::unordered_map<std::string, Rule> by_name_;
  Family default_family_ = Family::pointwise;
  bool adds_libraries_ = false;
};

std::vector<std::string_view> split(std::string_view text, char separator = ' ');

// Formulas that several families use.
void per_result_element(const Call& call, Cost& cost);
void per_operand_element(const Call& call, Cost& cost);
void bytes_only(const Call& call, Cost& cost);

void add_attention_rules(Rules& rules);
void add_convolution_rules(Rules& rules);
void add_indexing_rules(Rules& rules);
void add_linalg_rules(Rules& rules);
void add_loss_rules(Rules& rules);
void add_matmul_rules(Rules& rules);
void add_movement_rules(Rules& rules);
void add_norm_rules(Rules& rules);
void add_optimizer_rules(Rules& rules);
void add_pointwise_rules(Rules& rules);
void add_recurrent_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_resampling_rules(Rules& rules);

// The ops and functions of other libraries.
void add_bitsandbytes_rules(Rules& rules);
void add_flash_attention_rules(Rules& rules);
void add_transformer_engine_rules(Rules& rules);
void add_vllm_product_rules(Rules& rules);
void add_vllm_rules(Rules& rules);

}  // namespace flopsx::cost
