#include "recording/weights/gradient_ledger.h"

#include <algorithm>

namespace flopsx {

std::size_t GradientLedger::watch(std::uintptr_t address, std::size_t model) {
  parameters_.push_back({&received_.at({address, 0}, false), model});
  models_ = std::max(models_, model + 1);
  return parameters_.size() - 1;
}

std::vector<std::size_t> GradientLedger::missed() const {
  if (!any_received_) return {};
  std::vector<bool> trained(models_);
  for (const Parameter& parameter : parameters_) {
    if (parameter.has_gradient()) trained[parameter.model] = true;
  }
  std::vector<std::size_t> numbers;
  for (std::size_t number = 0; number < parameters_.size(); ++number) {
    const Parameter& parameter = parameters_[number];
    if (trained[parameter.model] && !parameter.has_gradient()) numbers.push_back(number);
  }
  return numbers;
}

void GradientLedger::end_step() {
  if (!any_received_.exchange(false)) return;
  // In two passes, since a new parameter may share the flag of a dead one at the same address.
  for (Parameter& parameter : parameters_) parameter.earlier_steps += parameter.has_gradient();
  for (Parameter& parameter : parameters_) {
    parameter.received->store(false, std::memory_order_relaxed);
  }
}

std::uint64_t GradientLedger::steps_used(std::size_t parameter) const {
  return parameters_.at(parameter).earlier_steps + parameters_[parameter].has_gradient();
}

}  // namespace flopsx
