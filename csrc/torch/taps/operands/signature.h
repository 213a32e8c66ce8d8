// A hash of all that describe() would tell a formula of a call, at a fraction of its cost.
#pragma once

#include <ATen/core/Tensor.h>

#include <bit>
#include <tuple>

#include "core/insert_only_map.h"
#include "torch/taps/operands/describe.h"

namespace flopsx {

class Signature {
 public:
  // Returns zero if the call has a value that the hash cannot cover.
  std::uint64_t value(std::uint64_t salt) const { return is_whole_ ? (hash_ ^ salt) | 1 : 0; }

  void add(const at::Tensor& tensor);
  void add(const at::Scalar& scalar);
  void add(double real) { mix(std::bit_cast<std::uint64_t>(real)); }
  void add(const at::Generator&) {}
  void add(const c10::IValue& index) { index.isTensor() ? add(index.toTensor()) : mix(0); }

  void add(const c10::SymInt& integer) {
    is_whole_ &= !integer.is_heap_allocated();
    mix(integer.as_int_unchecked());
  }

  template <class T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void add(T value) {
    mix(static_cast<std::uint64_t>(value));
  }

  template <Optional T>
  [[gnu::noinline, gnu::hot]] void add(const T& optional) {
    mix(optional.has_value());
    if (optional.has_value()) add(*optional);
  }

  template <Sequence List>
  [[gnu::noinline, gnu::hot]] void add(const List& list) {
    mix(list.size());
    for (const auto& value : list) {
      if constexpr (requires { value.get(); }) {
        add(value.get());  // c10::List yields proxies
      } else {
        add(value);
      }
    }
  }

  template <class... Values>
  void add(const std::tuple<Values...>& values) {
    std::apply([&](const auto&... each) { (add(each), ...); }, values);
  }

 private:
  void add_other(const at::Tensor& tensor);
  void mix(std::uint64_t word) { hash_ = mix_bits(hash_ ^ word) + 0x2545F4914F6CDD1D; }

  std::uint64_t hash_ = 0x9E3779B97F4A7C15;
  bool is_whole_ = true;
};

}  // namespace flopsx
