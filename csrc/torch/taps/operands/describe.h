// Turns an op's arguments and results into operands. Reads metadata only, and keeps no tensor.
#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <array>
#include <optional>
#include <span>

#include "core/arena.h"
#include "cost/operand.h"

namespace flopsx {

// Whether a tensor needs more than plain sizes and strides to describe it.
inline bool is_unusual(const c10::TensorImpl& impl) {
  constexpr c10::DispatchKeySet kLayouts{c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
                                         c10::DispatchKey::NestedTensor,
                                         c10::DispatchKey::MkldnnCPU, c10::DispatchKey::Python};
  return (impl.key_set().raw_repr() & kLayouts.raw_repr() & ~c10::full_backend_mask) ||
         impl.has_symbolic_sizes_strides();
}

// Each overload fills in a default-constructed operand. The typed overloads point into their
// argument, which must outlive the operand. The IValue overload copies, because a boxed call
// consumes its arguments.
void describe(cost::Operand& operand, const c10::IValue& value, Arena& arena);
void describe(cost::Operand& operand, const at::Tensor& tensor, Arena& arena);
void describe(cost::Operand& operand, const at::Scalar& scalar, Arena& arena);
void describe(cost::Operand& operand, const c10::SymInt& integer, Arena& arena);

inline void describe(cost::Operand& operand, bool flag, Arena&) {
  operand.kind = cost::Operand::Kind::boolean;
  operand.integer = flag;
}

inline void describe(cost::Operand& operand, std::int64_t integer, Arena&) {
  operand.kind = cost::Operand::Kind::integer;
  operand.integer = integer;
}

inline void describe(cost::Operand& operand, double real, Arena&) {
  operand.kind = cost::Operand::Kind::real;
  operand.real = real;
}

inline void describe(cost::Operand& operand, at::ScalarType dtype, Arena&) {
  operand.kind = cost::Operand::Kind::dtype;
  operand.dtype = static_cast<std::uint8_t>(dtype);
}

inline void describe(cost::Operand& operand, std::string_view text, Arena& arena) {
  operand.kind = cost::Operand::Kind::text;
  operand.text = arena.copy(text.data(), text.size());
  operand.rank = static_cast<std::uint32_t>(text.size());
}

inline void describe(cost::Operand& operand, at::MemoryFormat, Arena&) {
  operand.kind = cost::Operand::Kind::other;
}

inline void describe(cost::Operand& operand, const at::Generator&, Arena&) {
  operand.kind = cost::Operand::Kind::other;
}

template <class T>
concept Optional = requires(const T& value) { value.has_value(); };

template <class T>
concept Sequence = requires(const T& value) { value.size(), value.begin(); };

template <Sequence List>
void describe(cost::Operand& operand, const List& list, Arena& arena);

template <Optional T>
void describe(cost::Operand& operand, const T& optional, Arena& arena) {
  if (optional.has_value()) describe(operand, *optional, arena);
}

template <Sequence List>
[[gnu::noinline]] void describe(cost::Operand& operand, const List& list, Arena& arena) {
  cost::Operand* item = arena.take<cost::Operand>(list.size());
  operand.kind = cost::Operand::Kind::list;
  operand.items = item;
  operand.rank = static_cast<std::uint32_t>(list.size());
  for (const auto& value : list) {
    if constexpr (requires { value.get(); }) {
      describe(*new (item) cost::Operand, value.get(), arena);  // c10::List yields proxies
    } else {
      describe(*new (item) cost::Operand, value, arena);
    }
    operand.complex |= item->complex;
    operand.bytes += item++->bytes;
  }
}

// Collects an op's device and its first few tensors, which are needed before the op runs.
class Survey {
 public:
  // With `last_device`, the last tensor on an accelerator decides the device, as a copy's source
  // does.
  Survey(bool finds_device, bool last_device) : finds_device_(finds_device), last_(last_device) {}

  void look(const at::Tensor& tensor);
  void look(const c10::IValue& value);

  template <class T>
  void look(const T& value) {
    if constexpr (std::is_same_v<T, at::TensorList> || std::is_same_v<T, at::ITensorListRef>) {
      if (!first_listed && !value.empty()) first_listed = &*value.begin();
      if (!finds_device_) return;
      for (const at::Tensor& tensor : value) look_for_device(tensor);
    }
  }

  std::span<const at::Tensor* const> first_tensors() const { return {tensors_.data(), count_}; }

  std::optional<c10::Device> device;
  const at::Tensor* first_listed = nullptr;  // the first item of the first list of tensors

 private:
  void look_for_device(const at::Tensor& tensor);

  const bool finds_device_;
  const bool last_;
  std::size_t count_ = 0;
  std::array<const at::Tensor*, 3> tensors_;
};

}  // namespace flopsx
