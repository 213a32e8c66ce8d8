#include "torch/taps/operands/packed_weights.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/class_type.h>
#include <ATen/native/quantized/PackedParams.h>
#include <pthread.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace flopsx {
namespace {

using Holder = c10::intrusive_ptr<torch::CustomClassHolder>;

struct Cache {
  struct Entry {
    // Keeps the address from being given to another weight.
    c10::weak_intrusive_ptr<torch::CustomClassHolder> holder;
    WeightShape shape;
  };

  std::mutex mutex;
  std::unordered_map<const void*, Entry> entries;
};

// Never destroyed. A forked child gets a new cache, since the old lock may never be released.
Cache* cache = [] {
  pthread_atfork(nullptr, nullptr, [] { cache = new Cache; });
  return new Cache;
}();

template <int kDimensions>
WeightShape shape_of(const Holder& holder) {
  const std::lock_guard lock(cache->mutex);
  if (const auto known = cache->entries.find(holder.get()); known != cache->entries.end()) {
    return known->second.shape;
  }
  std::erase_if(cache->entries, [](const auto& entry) { return entry.second.holder.expired(); });
  const at::Tensor weight =
      std::get<0>(static_cast<ConvPackedParamsBase<kDimensions>&>(*holder).unpack());
  WeightShape shape;
  for (const std::int64_t size : weight.sizes()) shape.sizes.at(shape.rank++) = size;
  cache->entries.emplace(
      holder.get(), Cache::Entry{c10::weak_intrusive_ptr<torch::CustomClassHolder>(holder), shape});
  return shape;
}

}  // namespace

std::optional<WeightShape> packed_convolution_weight(const c10::IValue& value) {
  if (!value.isCustomClass()) return std::nullopt;
  const c10::ivalue::Object& object = value.toObjectRef();
  const c10::QualifiedName& name = *object.type()->name();
  if (name.prefix() != "__torch__.torch.classes.quantized") return std::nullopt;
  const std::string& type = name.name();
  if (type == "Conv2dPackedParamsBase") return shape_of<2>(object.getSlot(0).toCapsule());
  if (type == "Conv3dPackedParamsBase") return shape_of<3>(object.getSlot(0).toCapsule());
  return std::nullopt;
}

std::uint8_t packed_matrix_width(const c10::IValue& value) {
  if (!value.isCustomClass()) return 0;
  const c10::ivalue::Object& object = value.toObjectRef();
  const std::string& type = object.type()->name()->name();
  if (type != "LinearPackedParamsBase" && type != "CellParamsBase") return 0;
  // The classes that hold float16 weights are in no header that can be included.
  const Holder holder = object.getSlot(0).toCapsule();
  const torch::CustomClassHolder& weights = *holder;
  return strcasestr(typeid(weights).name(), "fp16") ? 2 : 1;
}

void forget_packed_weights() {
  const std::lock_guard lock(cache->mutex);
  cache->entries.clear();
}

}  // namespace flopsx
