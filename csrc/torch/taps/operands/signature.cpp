#include "torch/taps/operands/signature.h"

#include <bit>

namespace flopsx {
namespace {

constexpr std::size_t kUsualRank = 4;
static_assert(kUsualRank <= C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE);

std::uint64_t kind_of(const c10::TensorImpl& impl) {
  return impl.sizes_default().size() << 16 |
         static_cast<unsigned>(impl.dtype().toScalarType()) << 8 | 1;
}

// Of the strides, only a zero matters: it marks a broadcast dimension.
std::uint64_t dimension(const c10::TensorImpl& impl, std::size_t dim) {
  return static_cast<std::uint64_t>(impl.sizes_default().data()[dim]) * 2 +
         (impl.strides_default().data()[dim] == 0);
}

// The offsets keep a size of 0 from erasing the other factor.
std::uint64_t product(std::uint64_t first, std::uint64_t second, std::uint64_t offset) {
  __extension__ const auto both =
      static_cast<unsigned __int128>(first ^ offset) * (second ^ std::rotl(offset, 29));
  return static_cast<std::uint64_t>(both) ^ static_cast<std::uint64_t>(both >> 64);
}

}  // namespace

// A loop over the rank would be mispredicted, so four dimensions are always hashed. A tensor's
// inline storage has room for them, and stale values there can only make two equal calls look
// different.
[[gnu::flatten, gnu::hot]] void Signature::add(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!tensor.defined() || is_unusual(impl) || impl.sizes_default().size() > kUsualRank)
      [[unlikely]] {
    return add_other(tensor);
  }
  mix(kind_of(impl) + product(dimension(impl, 0), dimension(impl, 1), 0xC2B2AE3D27D4EB4F) +
      product(dimension(impl, 2), dimension(impl, 3), 0xD6E8FEB86659FD93));
}

[[gnu::noinline]] void Signature::add_other(const at::Tensor& tensor) {
  if (!tensor.defined()) return mix(0);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (is_unusual(impl)) {
    is_whole_ = false;
    return;
  }
  mix(kind_of(impl));
  for (std::size_t dim = 0; dim < impl.sizes_default().size(); ++dim) mix(dimension(impl, dim));
}

[[gnu::hot]] void Signature::add(const at::Scalar& scalar) {
  if (scalar.isSymbolic() || scalar.isComplex()) [[unlikely]] {
    is_whole_ = false;
    return;
  }
  mix(static_cast<unsigned>(scalar.type()));
  mix(*static_cast<const std::uint64_t*>(scalar.data_ptr()));
}

}  // namespace flopsx
