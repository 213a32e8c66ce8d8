#include "python/lines/frames.h"

#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#if PY_VERSION_HEX >= 0x030F0000 || defined(Py_GIL_DISABLED)
#define FLOPSX_UNKNOWN_FRAMES
#elif PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

namespace flopsx {
namespace {

constexpr Py_ssize_t kLongestText = 4096, kLongestLineTable = 1 << 24;

template <class Pointer>
std::uintptr_t number_of(Pointer pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

const void* pointer_to(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }

// A freed object keeps its type, but the allocator puts null or a pointer in place of its reference
// count. A count leaves bits 32 to 47 clear, also where Python has flags above them.
bool is_alive(const void* object) {
  std::uint64_t count;
  std::memcpy(&count, object, sizeof count);
  return static_cast<std::uint32_t>(count) && !static_cast<std::uint16_t>(count >> 32);
}

}  // namespace

FrameReader::FrameReader(bool is_own_thread)
    : is_own_thread_(is_own_thread), process_(is_own_thread ? 0 : getpid()) {}

bool FrameReader::works() {
#ifdef FLOPSX_UNKNOWN_FRAMES
  return false;
#else
  const int known = 1;
  int copied = 0;
  return FrameReader(false).copy(&copied, &known, sizeof known) && copied == known;
#endif
}

const void* FrameReader::this_thread() { return PyGILState_GetThisThreadState(); }

bool FrameReader::copy(void* target, const void* source, std::size_t bytes) const {
  if (!source) return false;
  if (is_own_thread_) return std::memcpy(target, source, bytes);
  const iovec to{target, bytes}, from{const_cast<void*>(source), bytes};
  return process_vm_readv(process_, &to, 1, &from, 1, 0) == static_cast<ssize_t>(bytes);
}

bool FrameReader::copy_by_page(void* target, const void* source, std::size_t bytes) const {
  const std::uintptr_t offset = number_of(source) % kPageBytes, start = number_of(source) - offset;
  if (is_own_thread_ || !start || offset + bytes > kPageBytes) return copy(target, source, bytes);
  std::size_t at = std::ranges::find(page_starts_, start) - page_starts_.begin();
  if (at == kPages) {
    at = pages_copied_++ % kPages;
    page_starts_[at] = copy(pages_[at].data(), pointer_to(start), kPageBytes) ? start : 0;
  }
  return page_starts_[at] && std::memcpy(target, pages_[at].data() + offset, bytes);
}

const void* FrameReader::top_frame(const void* thread) const {
  const auto follow = [this](const void* object, std::size_t offset) -> const void* {
    const void* field = nullptr;
    if (object) copy(&field, pointer_to(number_of(object) + offset), sizeof field);
    return field;
  };
#if PY_VERSION_HEX >= 0x030D0000
  return follow(thread, offsetof(PyThreadState, current_frame));
#elif PY_VERSION_HEX >= 0x030B0000
  const void* c_frame = follow(thread, offsetof(PyThreadState, cframe));
  return follow(c_frame, offsetof(_PyCFrame, current_frame));
#else
  return follow(thread, offsetof(PyThreadState, frame));
#endif
}

std::optional<FrameReader::Frame> FrameReader::frame_at(const void* address) const {
#ifdef FLOPSX_UNKNOWN_FRAMES
  return std::nullopt;
#elif PY_VERSION_HEX >= 0x030B0000
  _PyInterpreterFrame frame;
  if (!copy_by_page(&frame, address, offsetof(_PyInterpreterFrame, localsplus)))
    return std::nullopt;
  // The interpreter's own entry frames, which lie on the C stack, have few valid fields.
#if PY_VERSION_HEX >= 0x030E0000
  if (frame.owner >= FRAME_OWNED_BY_INTERPRETER) return Frame{nullptr, frame.previous};
#elif PY_VERSION_HEX >= 0x030C0000
  if (frame.owner == FRAME_OWNED_BY_CSTACK) return Frame{nullptr, frame.previous};
#endif
#if PY_VERSION_HEX >= 0x030E0000
  const std::uintptr_t code = frame.f_executable.bits & ~std::uintptr_t{3};  // without its tag
  const std::uintptr_t instruction = number_of(frame.instr_ptr);
#elif PY_VERSION_HEX >= 0x030D0000
  const std::uintptr_t code = number_of(frame.f_executable);
  const std::uintptr_t instruction = number_of(frame.instr_ptr);
#else
  const std::uintptr_t code = number_of(frame.f_code), instruction = number_of(frame.prev_instr);
#endif
  const std::uintptr_t start = code + offsetof(PyCodeObject, co_code_adaptive);
  return Frame{pointer_to(code), frame.previous, static_cast<std::ptrdiff_t>(instruction - start)};
#else
  PyFrameObject frame;
  if (!copy_by_page(&frame, address, offsetof(PyFrameObject, f_blockstack))) return std::nullopt;
  return Frame{frame.f_code, frame.f_back, std::ptrdiff_t{frame.f_lasti} * 2};
#endif
}

std::optional<FrameReader::CodeIdentity> FrameReader::identity_of(const void* address) const {
  PyCodeObject code;
  constexpr std::size_t kBytes =
      std::max(offsetof(PyCodeObject, co_linetable), offsetof(PyCodeObject, co_name));
  if (!copy(&code, address, kBytes + sizeof(void*))) return std::nullopt;
  if (reinterpret_cast<PyObject*>(&code)->ob_type != &PyCode_Type) return std::nullopt;
  if (!is_own_thread_ && !is_alive(&code)) return std::nullopt;
  return CodeIdentity{number_of(code.co_filename), number_of(code.co_name),
                      number_of(code.co_linetable),
                      static_cast<std::uintptr_t>(code.co_firstlineno)};
}

bool FrameReader::read_text(std::uintptr_t address, std::u32string& text) const {
  PyASCIIObject head;
  if (!copy(&head, pointer_to(address), sizeof head)) return false;
  const std::size_t width = head.state.kind;
  const bool is_valid = head.ob_base.ob_type == &PyUnicode_Type && head.state.compact &&
                        head.length >= 0 && head.length <= kLongestText && width && width <= 4;
  if (!is_valid) return false;
  alignas(Py_UCS4) char characters[kLongestText * sizeof(Py_UCS4)];
  address += head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  if (!copy(characters, pointer_to(address), head.length * width)) return false;
  text.resize(head.length);
  for (std::size_t index = 0; index < text.size(); ++index) {
    text[index] = std::min<char32_t>(PyUnicode_READ(width, characters, index), 0x10FFFF);
  }
  return true;
}

bool FrameReader::read_code(const CodeIdentity& identity, Code& code) const {
  PyVarObject table;
  if (!read_text(identity[0], code.file) || !read_text(identity[1], code.function) ||
      !copy(&table, pointer_to(identity[2]), sizeof table) ||
      table.ob_base.ob_type != &PyBytes_Type || table.ob_size < 0 ||
      table.ob_size > kLongestLineTable) {
    return false;
  }
  code.first_line = static_cast<int>(identity[3]);
  code.line_table.resize(table.ob_size);
  const void* entries = pointer_to(identity[2] + offsetof(PyBytesObject, ob_sval));
  return copy(code.line_table.data(), entries, code.line_table.size());
}

// CPython documents both formats, in Objects/locations.md and Objects/lnotab_notes.txt.
int FrameReader::Code::line_at(std::ptrdiff_t offset) const {
  const auto byte = [this](std::size_t at) -> unsigned {
    return at < line_table.size() ? static_cast<unsigned char>(line_table[at]) : 0;
  };
  std::int64_t line = first_line;
  if (offset < 0) return 0;  // the frame has not reached its first instruction
  for (std::size_t at = 0; at < line_table.size();) {
#if PY_VERSION_HEX >= 0x030B0000
    const unsigned form = byte(at) >> 3 & 15;
    const bool has_line = form != 15;
    offset -= 2 * ((byte(at) & 7) + 1);
    if (form == 13 || form == 14) {
      std::int64_t value = 0;
      for (unsigned part = 0; part < 6; ++part) {
        value |= std::int64_t{byte(at + 1 + part) & 63} << 6 * part;
        if (!(byte(at + 1 + part) & 64)) break;
      }
      line += value & 1 ? -(value >> 1) : value >> 1;
    } else if (form >= 10 && form <= 12) {
      line += form - 10;
    }
    for (++at; at < line_table.size() && !(byte(at) & 128);) ++at;
#else
    const int change = static_cast<signed char>(byte(at + 1));
    const bool has_line = change != -128;
    offset -= byte(at);
    line += has_line ? change : 0;
    at += 2;
#endif
    if (offset < 0) return has_line && line > 0 ? static_cast<int>(line) : 0;
  }
  return 0;
}

}  // namespace flopsx
