#include "python/lines/source_lines.h"

namespace flopsx {
namespace {

// A program may generate code without end, and a stack that is read in flux may have a loop.
constexpr std::size_t kMostCodes = 1 << 14, kMostLines = 1 << 16, kMostFrames = 1024;
constexpr std::size_t kMostBeyond = 16, kUsesPerCheck = 16;
constexpr std::size_t kGeneratedNameLength = 55;  // Inductor names a file "c", a hash and ".py"

}  // namespace

SourceLines::Kind SourceLines::kind_of(const FrameReader::Code& code) const {
  const std::u32string_view file = code.file, name = file.substr(file.rfind(U'/') + 1);
  if (file.starts_with(folders_.flopsx)) return Kind::flopsx;
  if (file.starts_with(folders_.torch)) {
    const auto inner = file.substr(folders_.torch.size());
    if (inner.starts_with(U"optim/")) return Kind::optimizer;
    if (inner.starts_with(U"utils/data/")) return Kind::loader;
    return code.function == U"_engine_run_backward" ? Kind::engine : Kind::torch;
  }
  if (name.size() == kGeneratedNameLength && name[0] == U'c' && name.find(U'_') == name.npos) {
    return Kind::engine;
  }
  if (file.starts_with(U"<eval_with_key>")) return Kind::torch;
  if (file.find(U"-packages/") != file.npos || file == U"<string>") return Kind::library;
  const bool is_standard = file.starts_with(folders_.standard) || file.starts_with(U"<frozen ");
  return is_standard ? Kind::standard : Kind::user;
}

// A check that the address still holds the same code may take a system call. So code of a kind
// before `least_checked`, which would only be passed over, is checked now and then.
SourceLines::Known* SourceLines::known(const FrameReader& reader, const void* address,
                                       Kind least_checked) {
  const auto found = codes_.find(address);
  if (found != codes_.end() && found->second.kind < least_checked &&
      ++found->second.unchecked_uses % kUsesPerCheck) {
    return &found->second;
  }
  const bool is_same =
      found != codes_.end() && found->second.identity == reader.identity_of(address);
  return is_same ? &found->second : read(reader, address);
}

SourceLines::Known* SourceLines::read(const FrameReader& reader, const void* address) {
  const auto identity = reader.identity_of(address);
  if (!identity || !reader.read_code(*identity, last_read_)) return nullptr;
  const auto found = codes_.find(address);
  if (found != codes_.end() && found->second.code == last_read_) {
    found->second.identity = *identity;
    return &found->second;
  }
  // The code may have been freed while it was read, so new contents must be read twice alike.
  FrameReader::Code code;
  if (names_.size() >= kMostLines || identity != reader.identity_of(address) ||
      !reader.read_code(*identity, code) || code != last_read_) {
    return nullptr;
  }
  if (codes_.size() >= kMostCodes) codes_.clear();
  const auto& [names, kind] = *names_.try_emplace({code.file, code.function}, kind_of(code)).first;
  return &(codes_[address] = {*identity, std::move(code), &names, kind});
}

Caller SourceLines::find(const void* thread, bool is_own_thread) {
  const FrameReader reader(is_own_thread);
  const std::lock_guard lock(mutex_);
  Caller caller;
  Spot inner{}, own{};
  bool is_innermost = true;
  const void* address = reader.top_frame(thread);
  bool is_in_loader = false;
  // Beyond the user's own line, only a loader is looked for, and that calls no deep code.
  for (std::size_t depth = 0, beyond = 0; address && depth < kMostFrames && beyond < kMostBeyond;
       ++depth, beyond += own.first != nullptr) {
    const auto frame = reader.frame_at(address);
    if (!frame) {
      if (own.first) break;
      return {};
    }
    const Kind least_checked = is_own_thread || depth == 0 ? Kind::standard
                               : inner.first               ? Kind::user
                                                           : Kind::library;
    // Code that is freed before it can be read counts for the line that called it.
    Known* code = frame->code ? known(reader, frame->code, least_checked) : nullptr;
    address = frame->previous;
    if (!code || code->kind == Kind::standard) continue;
    if (!inner.first) {
      const bool is_flopsx = is_innermost && code->kind == Kind::flopsx;
      caller.is_in_library_work |= is_flopsx || code->kind == Kind::engine;
    }
    is_innermost = false;
    is_in_loader |= code->kind == Kind::loader;
    // An optimizer's closure is the user's work, but a loader's collator is the loader's.
    caller.keeps_to_host |= is_in_loader || (code->kind == Kind::optimizer && !inner.first);
    if (code->kind < Kind::library || own.first || (inner.first && code->kind != Kind::user)) {
      continue;
    }
    code = read(reader, frame->code);  // an identity is not enough to name a line by
    if (!code) continue;
    if (code->last_offset != frame->offset) {
      code->last_offset = frame->offset;
      code->last_line = code->code.line_at(frame->offset);
    }
    if (!code->last_line) return {};
    if (!inner.first) inner = {code->names, code->last_line};
    if (code->kind == Kind::user) own = {code->names, code->last_line};
  }
  const std::tuple key{inner, own == inner ? Spot{} : own, is_in_loader};
  if (inner.first && (ids_.size() < kMostLines || ids_.contains(key))) {
    caller.line = ids_.try_emplace(key, ids_.size() + 1).first->second;
  }
  return caller;
}

std::vector<SourceLines::Line> SourceLines::lines() const {
  const std::lock_guard lock(mutex_);
  std::vector<Line> found(ids_.size());
  for (const auto& [key, id] : ids_) {
    const auto& [inner, own, is_in_loader] = key;
    found[id - 1] = {inner.first->first, inner.first->second,
                     inner.second,       own.first ? own.first->first : U"",
                     own.second,         is_in_loader};
  }
  return found;
}

}  // namespace flopsx
