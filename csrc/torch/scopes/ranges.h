// Handles `record_function` ranges. The program's own ranges become regions. The ranges that
// torch.optim opens mark the optimizer phase: unlike its hooks, they also end when a step raises.
#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <ATen/core/operator_name.h>

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/scope_tree.h"

namespace flopsx {

// Returns the tap of an op that opens or closes a range. A RecordFunction callback would see the
// ranges too, but autograd then sets up each kind of range that the callback asks for, twice for
// every node.
std::optional<c10::KernelFunction> range_tap(const c10::OperatorName& name);

// Returns the region for a range's name, for RangeNames::site_of(). The bindings set it once.
using RangeNamer = std::optional<SiteNumber> (*)(std::string_view name);
extern RangeNamer range_namer;

// Is offered each range that the calling thread opens, and, with kNoSite, each that it closes. It
// returns true if it has entered or left the region itself. The thread of an event loop has one,
// since a range there belongs to a task. Null removes it.
using RangeListener = bool (*)(SiteNumber site, std::uint64_t token);
void listen_to_ranges(RangeListener listener);

}  // namespace flopsx
