// An allocator that takes pages straight from the operating system, and frees them all at once.
//
// flopsx allocates in the middle of the user's step. On the program's heap, each small block would
// split the hole that a large tensor has left, and the process would grow by the tensor's size. In
// a pool, data also lies in the order of its first use, which is the order of every later step.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <memory_resource>
#include <new>
#include <utility>

namespace flopsx {

// Lock-free. Every block starts on a cache line, and is not freed before the pool.
class Pool final : public std::pmr::memory_resource {
 public:
  static constexpr std::size_t kAlignment = 64;

  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  ~Pool() override {
    for (Chunk* chunk = newest_.load(); chunk;) unmap(std::exchange(chunk, chunk->older));
  }

  // The pool never runs the object's destructor, so the caller must if it matters.
  template <class T, class... Arguments>
  T* make(Arguments&&... arguments) {
    return new (take<T>(1)) T(std::forward<Arguments>(arguments)...);
  }

  // Returns uninitialized memory.
  template <class T>
  T* take(std::size_t count) {
    static_assert(alignof(T) <= kAlignment);
    return static_cast<T*>(do_allocate(count * sizeof(T), alignof(T)));
  }

 private:
  // Pages cost nothing until they are touched.
  static constexpr std::size_t kFirstChunk = 1 << 16;
  static constexpr std::size_t kLargestChunk = 1 << 24;

  struct alignas(kAlignment) Chunk {
    Chunk* older;
    std::size_t size;
    std::atomic<std::size_t> used;
  };

  static void unmap(Chunk* chunk) { munmap(chunk, chunk->size); }

  [[gnu::noinline]] void* do_allocate(std::size_t bytes, std::size_t alignment) override {
    if (alignment > kAlignment) {
      std::size_t room = bytes + alignment;
      void* start = do_allocate(room, kAlignment);
      return std::align(alignment, bytes, start, room);
    }
    bytes = (bytes + kAlignment - 1) / kAlignment * kAlignment;
    // Acquire: pairs with the exchange that published the chunk.
    for (Chunk* chunk = newest_.load(std::memory_order_acquire);;) {
      // Relaxed: the sum only has to hand out distinct ranges.
      const std::size_t start = chunk ? chunk->used.fetch_add(bytes, std::memory_order_relaxed) : 0;
      if (chunk && start + bytes <= chunk->size) return reinterpret_cast<std::byte*>(chunk) + start;

      const std::size_t needed = sizeof(Chunk) + bytes;
      const std::size_t usual = chunk ? std::min(2 * chunk->size, kLargestChunk) : kFirstChunk;
      const std::size_t size = std::max(usual, needed);
      void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      Chunk* fresh = new (pages) Chunk{chunk, size, needed};
      // Release publishes our chunk; acquire reads the chunk of a thread that won the race.
      if (newest_.compare_exchange_strong(chunk, fresh, std::memory_order_acq_rel))
        return fresh + 1;
      unmap(fresh);
    }
  }

  void do_deallocate(void*, std::size_t, std::size_t) override {}
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  std::atomic<Chunk*> newest_{nullptr};
};

}  // namespace flopsx
