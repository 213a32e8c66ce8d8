// Finds the line of the program that a thread is on, and numbers the lines that it has found.
#pragma once

#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "python/lines/frames.h"
#include "recording/lines/line_log.h"

namespace flopsx {

class SourceLines {
 public:
  // Each ends in a slash.
  struct Folders {
    std::u32string torch, flopsx, standard;
  };

  // The innermost line outside those folders. If it is a library's, the caller is the innermost
  // line of the user's own, if there is one.
  struct Line {
    std::u32string file, function;
    int line = 0;
    std::u32string caller_file;
    int caller_line = 0;
    bool is_in_loader = false;
  };

  explicit SourceLines(Folders folders) : folders_(std::move(folders)) {}

  Caller find(const void* thread, bool is_own_thread);
  // By their ids, which begin at 1.
  std::vector<Line> lines() const;

 private:
  enum class Kind { standard, flopsx, torch, optimizer, loader, engine, library, user };
  using Names = std::pair<std::u32string, std::u32string>;
  using Spot = std::pair<const Names*, int>;

  struct Known {
    FrameReader::CodeIdentity identity;
    FrameReader::Code code;
    const Names* names;
    Kind kind;
    unsigned unchecked_uses = 0;
    std::ptrdiff_t last_offset = -1;
    int last_line = 0;
  };

  Known* known(const FrameReader& reader, const void* code, Kind least_checked);
  Known* read(const FrameReader& reader, const void* code);
  Kind kind_of(const FrameReader::Code& code) const;

  const Folders folders_;
  mutable std::mutex mutex_;
  std::unordered_map<const void*, Known> codes_;
  FrameReader::Code last_read_;  // a member, so that reading known code allocates nothing
  std::map<Names, Kind> names_;
  std::map<std::tuple<Spot, Spot, bool>, LineId> ids_;
};

}  // namespace flopsx
