// What is known about one overload of a tapped op, worked out once from its schema.
#pragma once

#include <ATen/core/boxing/OperatorKernel.h>
#include <ATen/core/function_schema.h>
#include <c10/core/DispatchKeySet.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "core/table.h"
#include "cost/rule.h"

namespace flopsx {

// What each call reads comes first, in one cache line.
struct alignas(64) Tap {
  Tap(const c10::OperatorName& name, OpId op) : op(op), name(name) {}

  // Leaves `rule` null if the schema lacks an operand that the rule needs, or has another type.
  void bind(const c10::FunctionSchema& schema, const cost::Rule* wanted);

  void use_user_formula(bool on) {
    has_user_formula = on;
    if (on && rule) has_any_replaced_rule = true;
  }

  // For an op that is no longer defined. Its name may come back with another schema.
  void unbind();

  // While this is false, a repeated call need not read its tap, which is seldom in the cache.
  static inline std::atomic<bool> has_any_replaced_rule{false};

  const cost::Rule* rule = nullptr;
  const OpId op;
  std::atomic<bool> has_user_formula{false};
  bool in_place = false;
  bool runs_on_source_device = false;
  bool may_use_weights = false;  // a product, a convolution, or the copy that casts a weight
  bool reads_values = false;     // the host needs a tensor's values, as for the result's shape
  cost::Binding binding{};

  // One bit for each argument. Those past the 64th count as read only.
  std::uint64_t unread = 0;
  std::uint64_t written_not_returned = 0;

  // The positions of the rule's `lengths`.
  bool reads_lengths = false;
  std::array<std::uint8_t, cost::kMostLengths> lengths{};

  const c10::OperatorName name;
};

// A schema for a call that the dispatcher does not know. Spaces separate the arguments' names.
c10::FunctionSchema schema_with_names(const std::string& name, std::string_view arguments);

// The fields of a Tap that a typed tap's usual call needs. All TypedTaps lie together in one pool,
// and are never freed.
struct TypedTap : c10::OperatorKernel {
  explicit TypedTap(const Tap& tap) : tap(tap), op(tap.op), may_use_weights(tap.may_use_weights) {}

  static void* operator new(std::size_t bytes);
  static void operator delete(void*) {}

  const Tap& tap;
  const OpId op;
  const bool may_use_weights;
};

// Gives the cost of an op with a user's formula, or false if it failed. Set once, by the bindings.
using UserFormula = bool (*)(const Tap&, std::span<const cost::Operand> arguments,
                             std::span<const cost::Operand> results, cost::Cost&);
extern UserFormula user_formula;

// The dispatch keys that a tap redispatches with. PythonDispatcher is kept, or its handlers would
// be skipped for tapped ops and tracing would change.
inline c10::DispatchKeySet keys_below_tap(c10::DispatchKeySet keys) {
  constexpr auto kBelow =
      c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect) |
      c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher);
  return keys & kBelow;
}

}  // namespace flopsx
