// Reads a thread's Python frames without the GIL. This is the only code that knows their layout.
//
// Another thread's frames change while they are read, and their objects may be freed. So they are
// copied by a system call that fails where a plain read would crash, and a copy may be rubbish.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace flopsx {

class FrameReader {
 public:
  struct Frame {
    const void* code = nullptr;
    const void* previous = nullptr;
    std::ptrdiff_t offset = 0;  // of the running instruction, in bytes
  };

  // The addresses of a code object's parts. Code that is compiled where other code was just freed
  // may have the same ones, and then only the contents differ.
  using CodeIdentity = std::array<std::uintptr_t, 4>;

  struct Code {
    std::u32string file;
    std::u32string function;
    int first_line = 0;
    std::string line_table;

    // Returns 0 for an instruction that has no line.
    int line_at(std::ptrdiff_t offset) const;
    bool operator==(const Code&) const = default;
  };

  // Whether this Python's layout is known, and the system lets a process copy its own memory.
  static bool works();
  // Null on a thread that has never run Python.
  static const void* this_thread();

  // Make a reader for each look at another thread, since it keeps the pages that it has copied.
  explicit FrameReader(bool is_own_thread);

  const void* top_frame(const void* thread) const;
  std::optional<Frame> frame_at(const void* address) const;
  std::optional<CodeIdentity> identity_of(const void* code) const;
  // Reuses the memory of `code`, and leaves rubbish there if it fails.
  bool read_code(const CodeIdentity& identity, Code& code) const;

 private:
  static constexpr std::size_t kPageBytes = 4096, kPages = 4;

  bool copy(void* target, const void* source, std::size_t bytes) const;
  // Frames lie close together, so whole pages take fewer system calls, and agree better in time.
  bool copy_by_page(void* target, const void* source, std::size_t bytes) const;
  bool read_text(std::uintptr_t address, std::u32string& text) const;

  bool is_own_thread_;
  int process_;
  mutable std::size_t pages_copied_ = 0;
  mutable std::array<std::uintptr_t, kPages> page_starts_{};
  mutable std::array<std::array<char, kPageBytes>, kPages> pages_;
};

}  // namespace flopsx
