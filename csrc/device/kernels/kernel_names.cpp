#include "device/kernels/kernel_names.h"

#include <cxxabi.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <vector>

namespace flopsx {
namespace {

constexpr std::size_t kMostNames = 4096, kMostSymbols = 16384, kLongestName = 64;

struct KernelNames {
  std::mutex mutex;
  std::map<std::string, KernelName, std::less<>> by_symbol;
  std::vector<std::string> by_id{"kernel::other"};
};

// Never destroyed, since CUPTI's thread may outlive static destructors.
KernelNames& kernel_names() {
  static KernelNames* const names = [] {
    const auto unlock = [] { kernel_names().mutex.unlock(); };
    pthread_atfork([] { kernel_names().mutex.lock(); }, unlock, unlock);
    return new KernelNames;
  }();
  return *names;
}

}  // namespace

std::string short_kernel_name(const char* symbol) {
  const bool is_mangled = std::string_view(symbol).starts_with("_Z");
  const std::unique_ptr<char, void (*)(void*)> demangled(
      is_mangled ? abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr) : nullptr, std::free);
  std::string name = demangled ? demangled.get() : symbol;
  constexpr std::string_view kAnonymous = "(anonymous namespace)::";
  for (std::size_t at; (at = name.find(kAnonymous)) != name.npos;)
    name.erase(at, kAnonymous.size());
  if (name.starts_with("void ")) name.erase(0, 5);
  // CUTLASS runs all its kernels through a few templates, whose argument says which one it is.
  for (const char* runner : {"cutlass::Kernel<", "cutlass::Kernel2<", "cutlass::device_kernel<"}) {
    if (name.starts_with(runner)) name.erase(0, std::string_view(runner).size());
  }
  name.resize(std::min({name.find_first_of("<>("), name.size(), kLongestName}));
  std::ranges::replace_if(name, [](unsigned char byte) { return byte > 126; }, '?');
  return name;
}

bool is_collective_kernel(std::string_view name) {
  return name.starts_with("nccl") || name.starts_with("rccl") || name.starts_with("mscclKernel");
}

KernelName kernel_name(const char* symbol) {
  if (!symbol) symbol = "unnamed";
  KernelNames& names = kernel_names();
  const std::lock_guard lock(names.mutex);
  if (const auto known = names.by_symbol.find(symbol); known != names.by_symbol.end()) {
    return known->second;
  }
  const std::string name = short_kernel_name(symbol), row = "kernel::" + name;
  auto index = static_cast<OpId>(std::ranges::find(names.by_id, row) - names.by_id.begin());
  if (index == kMostNames) index = 0;
  if (index == names.by_id.size()) names.by_id.push_back(row);
  const bool communicates = is_collective_kernel(name);
  const KernelName found{kFirstKernelName + index, communicates,
                         !communicates && name != "memcpy" && name != "memset"};
  if (names.by_symbol.size() == kMostSymbols) names.by_symbol.clear();
  names.by_symbol.emplace(symbol, found);
  return found;
}

std::string kernel_name_of(OpId id) {
  KernelNames& names = kernel_names();
  const std::lock_guard lock(names.mutex);
  return names.by_id.at(id - kFirstKernelName);
}

}  // namespace flopsx
