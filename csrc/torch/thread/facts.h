// What torch's thread-local state says about the op or module that is running.
#pragma once

#include <ATen/SequenceNumber.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <cstdint>

namespace flopsx {

// The number that autograd will give to the next node that this thread makes.
inline std::uint64_t next_node_number() { return at::sequence_number::peek(); }

// Fake tensors run their ops on the meta device, with the Meta dispatch key forced on.
inline bool is_in_fake_kernel() {
  return c10::impl::tls_local_dispatch_key_set().included_.has(c10::DispatchKey::Meta);
}

}  // namespace flopsx
