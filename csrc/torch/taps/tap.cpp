#include "torch/taps/tap.h"

#include <algorithm>
#include <cctype>
#include <optional>

namespace flopsx {
namespace {

std::optional<std::size_t> position_of(const c10::FunctionSchema& schema, std::string_view names) {
  for (const std::string_view name : cost::split(names, '|')) {
    if (std::isdigit(static_cast<unsigned char>(name[0]))) {
      const std::size_t position = name[0] - '0';
      if (position < schema.arguments().size()) return position;
    } else if (const auto position = schema.argumentIndexWithName(name)) {
      return *position;
    }
  }
  return std::nullopt;
}

// Tensor methods such as item() are watched in Python, since several of them dispatch no op.
constexpr std::string_view kReadingValues[] = {
    "aten::nonzero",    "aten::masked_select",      "aten::equal",    "aten::_unique2",
    "aten::unique_dim", "aten::unique_consecutive", "aten::bincount", "aten::repeat_interleave"};

std::uint64_t bit(std::size_t position) { return position < 64 ? std::uint64_t{1} << position : 0; }

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool is_returned(const c10::FunctionSchema& schema, const c10::Argument& argument) {
  return std::ranges::any_of(schema.returns(), [&](const c10::Argument& result) {
    return result.alias_info() && *result.alias_info() == *argument.alias_info();
  });
}

// A tensor, perhaps optional, or an object that packs one.
bool is_tensor(const c10::Type& type) {
  if (const auto optional = type.cast<c10::OptionalType>()) {
    return is_tensor(*optional->getElementType());
  }
  return type.kind() == c10::TypeKind::TensorType || type.kind() == c10::TypeKind::ClassType;
}

// A contraction's formula reads the shapes of its leading operands and of its result.
bool has_shapes(const c10::FunctionSchema& schema, const cost::Binding& binding, unsigned shaped) {
  const bool takes_lists = schema.name().starts_with("aten::_foreach_");
  for (unsigned index = 0; index < shaped && !takes_lists; ++index) {
    if (binding[index] == cost::kAbsent) continue;
    if (!is_tensor(*schema.arguments()[binding[index]].type())) return false;
  }
  return shaped == 0 || takes_lists || schema.returns().empty() ||
         is_tensor(*schema.returns()[0].type());
}

}  // namespace

UserFormula user_formula = nullptr;

c10::FunctionSchema schema_with_names(const std::string& name, std::string_view arguments) {
  std::vector<c10::Argument> declared;
  for (const std::string_view each : cost::split(arguments)) {
    declared.emplace_back(std::string(each), c10::AnyType::get());
  }
  return {name, "", std::move(declared), {}};
}

void Tap::bind(const c10::FunctionSchema& schema, const cost::Rule* wanted) {
  const auto& arguments = schema.arguments();
  reads_lengths = may_use_weights = false;
  in_place = !arguments.empty() && is_written(arguments[0]) && !arguments[0].is_out();
  runs_on_source_device = name.name == "aten::copy_";
  reads_values = std::ranges::count(kReadingValues, name.name) > 0;
  unread = written_not_returned = 0;
  for (std::size_t position = 0; position < arguments.size(); ++position) {
    const c10::Argument& argument = arguments[position];
    if (wanted && wanted->of_library) {
      if (is_written(argument) && is_returned(schema, argument)) unread |= bit(position);
      continue;
    }
    if (argument.is_out()) unread |= bit(position);
    if (is_written(argument) && !is_returned(schema, argument)) {
      written_not_returned |= bit(position);
    }
  }

  rule = wanted;
  if (!wanted) return;
  for (const std::string_view names : cost::split(wanted->unread)) {
    if (const auto position = position_of(schema, names)) unread |= bit(*position);
  }
  for (const std::string_view names : cost::split(wanted->updated)) {
    if (const auto position = position_of(schema, names)) written_not_returned |= bit(*position);
  }
  binding.fill(cost::kAbsent);
  std::size_t index = 0;
  for (std::string_view names : cost::split(wanted->operands)) {
    const bool optional = names.ends_with('?');
    if (optional) names.remove_suffix(1);
    const auto position = position_of(schema, names);
    if (!position && !optional) rule = nullptr;
    binding.at(index++) = static_cast<std::uint8_t>(position.value_or(cost::kAbsent));
  }
  // A library's formulas check their operands themselves.
  if (!wanted->of_library && !has_shapes(schema, binding, wanted->shaped)) rule = nullptr;

  may_use_weights =
      rule && ((rule->shaped == 2 && !rule->spans_modules) || name.name == "aten::copy_");

  lengths.fill(cost::kAbsent);
  index = 0;
  for (const std::string_view names : cost::split(wanted->lengths)) {
    const auto position = position_of(schema, names);
    lengths.at(index++) = static_cast<std::uint8_t>(position.value_or(cost::kAbsent));
    reads_lengths |= position.has_value();
  }
}

void* TypedTap::operator new(std::size_t bytes) {
  static Pool& pool = *new Pool;
  return pool.take<std::byte>(bytes);
}

void Tap::unbind() {
  rule = nullptr;
  in_place = reads_lengths = may_use_weights = false;
  unread = written_not_returned = 0;
}

}  // namespace flopsx
