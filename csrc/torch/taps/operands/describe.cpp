#include "torch/taps/operands/describe.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <array>

#include "torch/taps/operands/packed_weights.h"

namespace flopsx {
namespace {

using cost::Operand;
using Kind = Operand::Kind;
using Layout = Operand::Layout;

// A tensor operand of each dtype, with its element size in `bytes`.
const auto kByDtype = [] {
  std::array<Operand, c10::NumScalarTypes> operands;
  for (std::uint8_t index = 0; index < operands.size(); ++index) {
    const auto dtype = static_cast<at::ScalarType>(index);
    Operand& operand = operands[index];
    operand.kind = Kind::tensor;
    operand.dtype = index;
    if (dtype == at::ScalarType::Undefined) continue;
    operand.floating = c10::isFloatingType(dtype) || c10::isComplexType(dtype);
    operand.complex = c10::isComplexType(dtype);
    operand.is_mask = dtype == at::kBool;
    operand.two_per_byte = dtype == at::ScalarType::Float4_e2m1fn_x2;
    operand.bytes = c10::elementSize(dtype);
  }
  return operands;
}();

[[gnu::noinline]] std::uint64_t distinct_elements(c10::IntArrayRef sizes,
                                                  c10::IntArrayRef strides) {
  std::uint64_t count = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (strides[dim] != 0 || sizes[dim] == 0) count *= sizes[dim];
  }
  return count;
}

// The *_default accessors, unlike sizes() and strides(), never call into Python.
void set_sizes(Operand& operand, const c10::TensorImpl& impl) {
  const c10::IntArrayRef sizes = impl.sizes_default();
  operand.dims = sizes.data();
  operand.rank = static_cast<std::uint32_t>(sizes.size());
  operand.numel = impl.numel_default();
}

void set_strided(Operand& operand, const c10::TensorImpl& impl) {
  set_sizes(operand, impl);
  operand.bytes *= impl.is_contiguous_default(at::MemoryFormat::Contiguous)
                       ? operand.numel
                       : distinct_elements(impl.sizes_default(), impl.strides_default());
}

void set_sparse(Operand& operand, const at::Tensor& values, std::uint64_t index_bytes) {
  operand.layout = Layout::sparse;
  operand.numel = values.numel();
  operand.bytes = values.nbytes() + index_bytes;
}

void set_nested(Operand& operand, const at::native::NestedTensorImpl& impl, Arena& arena) {
  const at::Tensor& sizes = impl.get_nested_sizes();  // always in host memory
  operand.layout = Layout::nested;
  if (sizes.dim() == 2 && sizes.is_contiguous()) {
    operand.parts = sizes.size(0);
    operand.rank = static_cast<std::uint32_t>(sizes.size(1));
    operand.dims = arena.copy(sizes.const_data_ptr<std::int64_t>(), sizes.numel());
  }
  for (std::uint64_t index = 0; index < operand.parts; ++index) {
    operand.numel += operand.part(index).numel;
  }
  operand.bytes *= operand.numel;
}

[[gnu::noinline]] void set_unusual(Operand& operand, const c10::TensorImpl& impl, Arena& arena) {
  if (impl.has_symbolic_sizes_strides()) {
    operand.layout = Layout::unknown;
    operand.bytes = 0;
  } else if (const auto* nested = dynamic_cast<const at::native::NestedTensorImpl*>(&impl)) {
    set_nested(operand, *nested, arena);
  } else if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(&impl)) {
    set_sizes(operand, impl);
    set_sparse(operand, coo->values(), coo->indices().nbytes());
  } else if (const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(&impl)) {
    set_sizes(operand, impl);
    set_sparse(operand, csr->values(),
               csr->compressed_indices().nbytes() + csr->plain_indices().nbytes());
  } else if (impl.is_mkldnn()) {
    set_sizes(operand, impl);
    operand.bytes *= operand.numel;
  } else {
    set_strided(operand, impl);
  }
}

}  // namespace

[[gnu::flatten]] void describe(Operand& operand, const at::Tensor& tensor, Arena& arena) {
  if (!tensor.defined()) return;
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  operand = kByDtype[static_cast<std::size_t>(tensor.scalar_type())];
  if (is_unusual(impl)) [[unlikely]] {
    set_unusual(operand, impl, arena);
  } else {
    set_strided(operand, impl);
  }
}

void describe(Operand& operand, const at::Scalar& scalar, Arena& arena) {
  if (scalar.isSymbolic() || scalar.isComplex()) {
    operand.kind = Kind::other;
    operand.complex = scalar.isComplex();
  } else if (scalar.isBoolean()) {
    describe(operand, scalar.toBool(), arena);
  } else if (scalar.type() == at::kLong) {
    describe(operand, scalar.toLong(), arena);
  } else {
    describe(operand, scalar.toDouble(), arena);
  }
}

void describe(Operand& operand, const c10::SymInt& integer, Arena& arena) {
  operand.kind = Kind::other;
  if (const auto known = integer.maybe_as_int()) describe(operand, *known, arena);
}

void describe(Operand& operand, const c10::IValue& value, Arena& arena) {
  if (value.isTensor()) {
    describe(operand, value.toTensor(), arena);
    if (operand.layout < Layout::nested) operand.dims = arena.copy(operand.dims, operand.rank);
  } else if (value.isInt()) {
    describe(operand, value.toInt(), arena);
  } else if (value.isBool()) {
    describe(operand, value.toBool(), arena);
  } else if (value.isDouble()) {
    describe(operand, value.toDouble(), arena);
  } else if (value.isList()) {
    describe(operand, value.toListRef(), arena);
  } else if (value.isString()) {
    describe(operand, value.toStringView(), arena);
  } else if (const auto weight = packed_convolution_weight(value)) {
    operand = kByDtype[static_cast<std::size_t>(at::kQInt8)];
    operand.rank = weight->rank;
    operand.dims = arena.copy(weight->sizes.data(), weight->rank);
    operand.bytes = operand.numel = static_cast<std::uint64_t>(cost::product(operand.sizes()));
  } else if (!value.isNone()) {
    operand.kind = Kind::other;
    operand.complex = value.isComplexDouble();
    operand.packed_width = packed_matrix_width(value);
  }
}

void Survey::look(const at::Tensor& tensor) {
  if (tensor.defined() && count_ < tensors_.size()) tensors_[count_++] = &tensor;
  if (finds_device_) look_for_device(tensor);
}

void Survey::look_for_device(const at::Tensor& tensor) {
  if (!tensor.defined() || (device && !last_)) return;
  if (const c10::Device found = tensor.device(); !found.is_cpu()) device = found;
}

void Survey::look(const c10::IValue& value) {
  if (value.isTensor()) {
    look(value.toTensor());
  } else if (value.isList()) {
    const auto items = value.toListRef();
    if (!first_listed && !items.empty() && items[0].isTensor()) first_listed = &items[0].toTensor();
    if (!finds_device_ || !(value.isTensorList() || value.isOptionalTensorList())) return;
    for (const c10::IValue& item : items) look(item);
  }
}

}  // namespace flopsx
