// Scratch memory that is reused from one op to the next, so that describing a call allocates
// nothing.
#pragma once

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "core/pool.h"

namespace flopsx {

class Arena {
 public:
  // Returns uninitialized memory, which is valid until reset().
  template <class T>
  T* take(std::size_t count) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    const std::size_t bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    if (used_ + bytes >= size_) grow(bytes);
    std::byte* start = block_ + used_;
    used_ += bytes;
    return reinterpret_cast<T*>(start);
  }

  template <class T>
  const T* copy(const T* values, std::size_t count) {
    T* target = take<T>(count);
    std::copy_n(values, count, target);
    return target;
  }

  void reset() { used_ = 0; }

 private:
  static constexpr std::size_t kAlignment = 8;

  [[gnu::noinline]] void grow(std::size_t bytes) {
    size_ = std::max({std::size_t{2048}, 2 * size_, bytes});
    block_ = pool_.take<std::byte>(size_);
    used_ = 0;
  }

  std::size_t used_ = 0;
  std::size_t size_ = 0;
  std::byte* block_ = nullptr;
  Pool pool_;
};

}  // namespace flopsx
