// The ranges of `record_function`. A program's own become regions. Those that torch.optim opens
// give the optimizer's phase: unlike its hooks, they also end when a step raises.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <optional>
#include <string_view>

#include "core/scope_tree.h"

namespace flopsx {

// The tap of an op that opens or closes a range. A RecordFunction callback would see the ranges
// too, but autograd sets up each kind of range that a callback asks for anew, twice for every node.
std::optional<c10::KernelFunction> range_tap(const c10::OperatorName& name);

// Gives the region of a name, as RangeNames asks for it. Set once, by the bindings.
using RangeNamer = std::optional<SiteNumber> (*)(std::string_view name);
extern RangeNamer range_namer;

}  // namespace flopsx
