// Follows the allocators of the CPU and of the meta device, on every thread.
#pragma once

#include <c10/core/StorageImpl.h>

#include <utility>

namespace flopsx::memory {

void follow_allocators(bool on);

// Returns the address that identifies a storage's block, or null if it has none, and whether its
// free will be reported. A block that is older than the profile gets a reporting deleter if
// possible.
std::pair<const void*, bool> block_of(c10::StorageImpl& storage);

// Gives a meta storage a new block of this size. torch's own resizing bypasses the allocator there.
void resize_on_meta(c10::StorageImpl& storage, std::size_t size);

}  // namespace flopsx::memory
