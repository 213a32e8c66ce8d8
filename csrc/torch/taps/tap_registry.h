// Puts a tap on every computing op, by registering a function at DispatchKey::BackendSelect.
//
// That key is on for every thread, and lies below autograd, autocast, vmap, modes and subclasses,
// so each op is seen once, with its real shapes and dtype. Removing a tap while another
// thread dispatches its op raises in that thread, so taps stay in place and are armed by a flag.
// Call all of these but has_untapped_ops() with the GIL.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/table.h"
#include "cost/rule.h"

namespace flopsx {

// Taps the ops that have been defined since the last call, and returns their names.
std::vector<std::string_view> install_taps();
void uninstall_taps();
bool has_untapped_ops();

// A library may be imported just before its first op runs, with no module call in between. So
// `on_library_op` is called when an op with a library's rule is defined. It runs under the
// dispatcher's lock, on any thread, and should have install_library_taps() called soon afterwards.
extern void (*on_library_op)();
void install_library_taps();

// Ops are named without their overload, as in "aten::mm".
OpId op_id(const std::string& name);
const std::vector<std::string>& op_names();

void set_user_formula(const std::string& name, bool on);

struct CallCost {
  cost::Cost cost;
  std::uint8_t dtype = kNoDtype;
  std::vector<cost::Sizes> shapes;  // those that a contraction is listed under
};

// The cost of a call that passed no tap, such as a node in a fused op or an op in a trace. Empty if
// the op has no rule, or the rule cannot count that call. For an op of a library that need not be
// installed, `overload` has the names of the arguments in parentheses, as in "(out a b)".
std::optional<CallCost> cost_by_rule(const std::string& name, const std::string& overload,
                                     std::span<const cost::Operand> arguments,
                                     std::span<const cost::Operand> results);

// Name, overload, treatment ("contraction", "formula", "uncounted", "inner ops" or "no work") and
// whether its tap is typed: for each overload of one op, or of all.
using OpStatus = std::tuple<std::string, std::string, std::string, bool>;
std::vector<OpStatus> op_statuses(const std::string& name = {});

// The family in the cost rule of the op with this name, or null if the op has no rule.
const char* family_of(const std::string& name);

}  // namespace flopsx
