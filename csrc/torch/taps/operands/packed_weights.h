// The sizes of quantized weights, which reach a tap inside an opaque object.
#pragma once

#include <ATen/core/ivalue.h>

#include <array>
#include <cstdint>
#include <optional>

namespace flopsx {

struct WeightShape {
  std::array<std::int64_t, 5> sizes{};
  std::uint32_t rank = 0;
};

// Empty for any other value. The only way to the shape is to unpack the weight, so it is cached.
std::optional<WeightShape> packed_convolution_weight(const c10::IValue& value);
void forget_packed_weights();

// The bytes of each element of a linear or recurrent layer's packed weights, or 0 for any other
// value. The op's other operands give the shape of these weights.
std::uint8_t packed_matrix_width(const c10::IValue& value);

}  // namespace flopsx
