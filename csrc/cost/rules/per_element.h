// FLOPs for each element, for the steps that fused ops share with the plain ops.
#pragma once

namespace flopsx::cost {

inline constexpr unsigned kSigmoidFlops = 3;          // exp, add, divide
inline constexpr unsigned kGeluFlops = 5;             // scale, erf, add, two products
inline constexpr unsigned kSoftmaxFlops = 5;          // max, subtract, exp, sum, divide
inline constexpr unsigned kSoftmaxBackwardFlops = 4;  // product, sum, subtract, product
inline constexpr unsigned kStatisticsFlops = 3;       // sum, square, sum
inline constexpr unsigned kNormalizeFlops = 2;        // subtract, scale
inline constexpr unsigned kRmsNormFlops = 3;          // square, sum, scale
inline constexpr unsigned kQuantizeFlops = 2;         // scale, round
inline constexpr unsigned kDynamicQuantizeFlops = 1 + kQuantizeFlops;  // it first finds the maximum
inline constexpr unsigned kAdamFlops = 13;  // moments 3 and 4, denominator 3, update 3
inline constexpr unsigned kAdagradFlops = 8;
inline constexpr unsigned kFlopsPerScore = 1 + kSoftmaxFlops;  // the scale, then the softmax

}  // namespace flopsx::cost
