#include "device/kernels/kernel_timer.h"

#include "device/kernels/kernel_source.h"

namespace flopsx {

KernelTimer::KernelTimer(KernelSource& source, std::uint32_t thread_index)
    : source_(source), thread_(thread_index) {
  follows_scopes_ = true;
}

std::uint64_t KernelTimer::tag(Tag::Kind kind, std::uint64_t value) const {
  return Tag{source_.id_, source_.period_.load(std::memory_order_relaxed), kind, value}.pack();
}

// A tag has room for only 2^kThreadBits threads. The kernels of later threads are listed by name.
std::uint64_t KernelTimer::ticket_tag(const Tickets::Ticket& ticket) {
  issued_ = 1;
  if (thread_ >> Tag::kThreadBits) return tag(Tag::Kind::place, pack_place(ticket.launcher));
  if (!tickets_) tickets_ = &source_.ledger_.tickets_of(thread_);
  issued_ = tickets_->issue(ticket);
  return tag(Tag::Kind::ticket, std::uint64_t{thread_} << 32 | issued_);
}

void KernelTimer::retag(std::uint64_t tag) {
  leave_op(nullptr);  // ends an op that threw
  if (tag == tag_) return;
  if (tag_) source_.cupti_.pop();
  if ((tag_ = tag)) source_.cupti_.push(tag);
}

void KernelTimer::leave_op(Row* row) {
  if (in_op_ == 0) return;
  source_.cupti_.pop();
  if (tickets_) tickets_->close(in_op_, row);
  in_op_ = 0;
}

void KernelTimer::note_stream(const StreamId& stream) {
  if (stream != last_stream_) source_.note_stream(last_stream_ = stream);
}

KernelTimer::Ticket KernelTimer::begin_op(const StreamId& stream, Tick) {
  leave_op(nullptr);
  note_stream(stream);
  source_.cupti_.push(
      ticket_tag({{launcher_.scope, launcher_.phase}, gap_account_, nullptr, true}));
  return in_op_ = issued_;
}

void KernelTimer::end_op(Ticket ticket, Row& row, std::uint64_t, Tick now) {
  if (ticket == in_op_) leave_op(&row);
  note_work(now);
}

void KernelTimer::open_span(const StreamId& stream, Tick, bool) { note_stream(stream); }

void KernelTimer::follow(const Launcher& launcher, Standing standing) {
  launcher_ = launcher;
  if (standing == Standing::unobserved) return retag(tag(Tag::Kind::unobserved, 0));
  // A thread that is in no scope may never call flopsx again, so no tag is left pushed on it.
  if (standing == Standing::outside && !source_.is_starter()) return retag(0);
  retag(launcher.row ? ticket_tag({launcher}) : tag(Tag::Kind::place, pack_place(launcher)));
}

void KernelTimer::follow_graph(const GraphNodes* nodes) {
  retag(ticket_tag({{launcher_.scope, launcher_.phase}, gap_account_, nodes}));
  note_work(clock::now());
}

void KernelTimer::forget() {
  retag(0);
  last_work_ = kNever;
  gap_account_ = nullptr;
}

}  // namespace flopsx
