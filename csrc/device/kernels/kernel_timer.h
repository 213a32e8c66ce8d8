// Keeps a CUPTI tag on one thread that identifies the scope or op that is launching kernels. It
// makes no call to the device.
#pragma once

#include <cstdint>

#include "device/kernels/tickets.h"
#include "device/time_source.h"

namespace flopsx {

class KernelSource;

class KernelTimer final : public ThreadTimer {
 public:
  KernelTimer(KernelSource& source, std::uint32_t thread_index);

  Ticket begin_op(const StreamId& stream, Tick now) override;
  void end_op(Ticket ticket, Row& row, std::uint64_t bytes, Tick now) override;
  void skip_op(Ticket ticket, Row& row, Tick now) override { end_op(ticket, row, 0, now); }
  void open_span(const StreamId& stream, Tick now, bool has_work) override;
  void follow(const Launcher& launcher, Standing standing) override;
  void follow_graph(const GraphNodes* nodes) override;
  void interrupt() override {}
  void forget() override;

 private:
  void close_spans(Tick) override {}
  std::uint64_t tag(Tag::Kind kind, std::uint64_t value) const;
  std::uint64_t ticket_tag(const Tickets::Ticket& ticket);
  void retag(std::uint64_t tag);
  void leave_op(Row* row);
  void note_stream(const StreamId& stream);

  KernelSource& source_;
  const std::uint32_t thread_;
  Tickets* tickets_ = nullptr;  // made when the thread first needs them
  Launcher launcher_;
  std::uint64_t tag_ = 0;    // the innermost scope's tag, or 0
  std::uint32_t in_op_ = 0;  // the running op's ticket, pushed above `tag_`
  std::uint32_t issued_ = 0;
  StreamId last_stream_;
};

}  // namespace flopsx
