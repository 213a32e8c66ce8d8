#include "cost/rule.h"

#include <algorithm>

namespace flopsx::cost {

const Rules& Rules::builtin() {
  // Never destroyed: other threads may still run ops while the process exits.
  static const Rules& rules = *[] {
    auto* all = new Rules;
    for (const auto& [family, add_rules] : {
             std::pair{Family::attention, &add_attention_rules},
             {Family::convolution, add_convolution_rules},
             {Family::indexing, add_indexing_rules},
             {Family::linalg, add_linalg_rules},
             {Family::loss, add_loss_rules},
             {Family::product, add_matmul_rules},
             {Family::copy, add_movement_rules},
             {Family::normalization, add_norm_rules},
             {Family::optimizer, add_optimizer_rules},
             {Family::pointwise, add_pointwise_rules},
             {Family::recurrent, add_recurrent_rules},
             {Family::reduction, add_reduction_rules},
             {Family::resampling, add_resampling_rules},
         }) {
      all->default_family_ = family;
      add_rules(*all);
    }
    all->adds_libraries_ = true;
    for (const auto& [family, add_rules] : {
             std::pair{Family::product, &add_bitsandbytes_rules},
             {Family::attention, add_flash_attention_rules},
             {Family::product, add_transformer_engine_rules},
             {Family::product, add_vllm_product_rules},
             {Family::pointwise, add_vllm_rules},
         }) {
      all->default_family_ = family;
      add_rules(*all);
    }
    return all;
  }();
  return rules;
}

const char* name_of(Family family) {
  static constexpr const char* kNames[] = {
      "product",       "convolution", "attention", "transformer layer", "recurrent",
      "normalization", "softmax",     "loss",      "pointwise",         "dropout",
      "random",        "reduction",   "sort",      "indexing",          "copy",
      "fill",          "resampling",  "linalg",    "optimizer"};
  static_assert(std::size(kNames) == static_cast<std::size_t>(Family::optimizer) + 1);
  return kNames[static_cast<std::size_t>(family)];
}

void Rules::add(Family family, std::string_view ops, Rule rule) {
  rule.family = family;
  rule.of_library = adds_libraries_;
  for (const std::string_view op : split(ops)) {
    const std::string name = (op.find("::") == op.npos ? "aten::" : "") + std::string(op);
    if (!by_name_.emplace(name, rule).second) throw std::logic_error("two rules for " + name);
  }
}

const Rule* Rules::find(std::string_view op) const {
  if (const auto found = by_name_.find(std::string(op)); found != by_name_.end()) {
    return &found->second;
  }
  return op.ends_with('_') ? find(op.substr(0, op.size() - 1)) : nullptr;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    const std::size_t length = std::min(text.find(separator), text.size());
    if (length != 0) words.push_back(text.substr(0, length));
    text.remove_prefix(std::min(length + 1, text.size()));
  }
  return words;
}

void per_result_element(const Call& call, Cost& cost) {
  cost.other_flops = Count{call.result().numel} * call.factor;
}

void per_operand_element(const Call& call, Cost& cost) {
  cost.other_flops = call[0].elements() * call.factor;
  if (call[0].complex && !call[0].is_tensor()) [[unlikely]] {
    // A list may mix real and complex tensors.
    for (const Operand& item : call[0].list()) {
      if (item.complex) cost.other_flops += Count{item.numel} * call.factor;
    }
    cost.in_real_arithmetic = true;
  }
}

void bytes_only(const Call&, Cost&) {}

}  // namespace flopsx::cost
