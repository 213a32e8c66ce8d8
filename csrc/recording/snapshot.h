// A plain copy of a recording, in seconds, that may be taken while threads still write to it.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "recording/recording.h"

namespace flopsx {

struct Snapshot {
  struct Scope {
    ScopeId id;
    ScopeId parent;
    Site site;
  };

  struct Label {
    Key key;
    Shapes shapes;  // points into the recording
    std::uint64_t sequence;
  };

  // One metric, with a value for each label.
  template <class Value>
  struct Column {
    std::string_view name;
    std::vector<std::optional<Value>> values;
  };

  explicit Snapshot(const Recording& recording);

  std::vector<Scope> scopes;  // parents first
  std::vector<Label> labels;
  std::vector<Column<Count>> counts;
  std::vector<Column<double>> times;
};

}  // namespace flopsx
