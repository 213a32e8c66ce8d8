// Typed taps. Boxing an op's arguments costs more than all the rest of a tap, so the ops that
// common models run most get a tap with their own signature. Ops of one signature share its
// code.
#include <ATen/Operators.h>

#include <array>
#include <tuple>

#include "torch/taps/meta_attention.h"
#include "torch/taps/op_call.h"
#include "torch/taps/operands/describe.h"
#include "torch/taps/operands/lengths.h"
#include "torch/taps/tap_functions.h"

namespace flopsx {
namespace {

template <class... Values>
std::array<cost::Operand, sizeof...(Values)> describe_all(Arena& arena, const Values&... values) {
  std::array<cost::Operand, sizeof...(Values)> operands;
  [[maybe_unused]] std::size_t index = 0;
  (describe(operands[index++], values, arena), ...);
  return operands;
}

template <class... Values>
auto describe_all(Arena& arena, const std::tuple<Values...>& results) {
  return std::apply([&](const auto&... values) { return describe_all(arena, values...); }, results);
}

// Between two ops, the program's own code evicts a tap from the caches and the TLBs. So a tap's
// cost is mostly the pages and cache lines that it touches, and a usual call touches few: this
// class has only the code that depends on the signature, and it redispatches through torch's own
// code for the op.
template <class Result, class... Arguments>
class TypedTapFor final : public TypedTap {
 public:
  using Below = Result (*)(c10::DispatchKeySet, Arguments...);

  TypedTapFor(const Tap& tap, Below below) : TypedTap(tap), below_(below) {}

  [[gnu::always_inline]] Result operator()(c10::DispatchKeySet keys, Arguments... arguments) {
    OpCall call(*this, keys);
    if (call.stage == OpCall::Stage::to_begin) [[unlikely]] {
      if constexpr (std::is_same_v<Result(Arguments...), at::_ops::clone::schema>) {
        if (Result joined = heads_joined_without_copy(arguments...); joined.defined())
          return joined;
      }
      begin(call, keys, arguments...);
    }
    if constexpr (std::is_void_v<Result>) {
      below_(keys_below_tap(keys), arguments...);
      finish(call, std::tuple(), arguments...);
    } else {
      Result result = below_(keys_below_tap(keys), arguments...);
      finish(call, result, arguments...);
      return result;
    }
  }

 private:
  [[gnu::always_inline]] static void finish(OpCall& call, const auto& result,
                                            const Arguments&... arguments) {
    if constexpr (std::is_same_v<Result(Arguments...), at::_ops::_grouped_mm::schema>) {
      if (call.stage == OpCall::Stage::counting && call.stop()) {
        count_by_offsets(call, result, arguments...);
      }
    } else if (call.stage == OpCall::Stage::counting) [[likely]] {
      call.read_clock();
      (call.signature.add(arguments), ...);
      call.signature.add(result);
      if (!call.repeat()) [[unlikely]] {
        count(call, result, arguments...);
      }
    }
  }

  [[gnu::noinline]] void begin(OpCall& call, c10::DispatchKeySet keys,
                               const Arguments&... arguments) const {
    Survey survey(is_on_accelerator(keys), tap.runs_on_source_device);
    (survey.look(arguments), ...);
    if (call.begin(keys, survey)) call.stage = OpCall::Stage::counting;
  }

  [[gnu::noinline]] static void count(OpCall& call, const auto& result,
                                      const Arguments&... arguments) {
    call.arena().reset();
    call.count(describe_all(call.arena(), arguments...), describe_all(call.arena(), result));
  }

  // The cost depends on the values of the third argument, so no call repeats another.
  static void count_by_offsets(OpCall& call, const auto& result, const Arguments&... arguments) {
    call.arena().reset();
    const at::Tensor offsets = std::get<2>(std::tie(arguments...)).value_or(at::Tensor());
    const LengthTensors lengths({offsets}, call.arena());
    call.use(lengths);
    call.count(describe_all(call.arena(), arguments...), describe_all(call.arena(), result));
  }

  const Below below_;
};

}  // namespace
}  // namespace flopsx

// The function that the dispatcher calls, specialized to mark it hot. Otherwise each instance would
// lie on a page of its own.
template <class Result, class... Arguments>
struct c10::impl::wrap_kernel_functor_unboxed_<flopsx::TypedTapFor<Result, Arguments...>,
                                               Result(c10::DispatchKeySet, Arguments...)> {
  [[gnu::noinline, gnu::hot]] static Result call(OperatorKernel* kernel, DispatchKeySet keys,
                                                 Arguments... arguments) {
    return (*static_cast<flopsx::TypedTapFor<Result, Arguments...>*>(kernel))(
        keys, std::forward<Arguments>(arguments)...);
  }
};

namespace flopsx {
namespace {

template <class Result, class... Arguments>
[[gnu::noinline]] c10::KernelFunction make(const Tap& tap,
                                           Result (*below)(c10::DispatchKeySet, Arguments...)) {
  using Kernel = TypedTapFor<Result, Arguments...>;
  return c10::KernelFunction::makeFromUnboxedFunctor<false, Kernel>(
      std::make_unique<Kernel>(tap, below));
}

struct TypedOp {
  std::string_view name;
  std::string_view overload;
  c10::KernelFunction (*make_tap_function)(const Tap&);
};

template <class... Ops>
constexpr std::array kTable{TypedOp{Ops::name, Ops::overload_name,
                                    [](const Tap& tap) { return make(tap, &Ops::redispatch); }}...};

namespace ops = at::_ops;

constexpr auto& kTypedOps = kTable<
    ops::mm, ops::mm_out, ops::bmm, ops::bmm_out, ops::addmm, ops::addmm_out, ops::baddbmm, ops::mv,
    ops::dot, ops::_grouped_mm, ops::convolution, ops::convolution_backward,
    ops::_scaled_dot_product_flash_attention_for_cpu,
    ops::_scaled_dot_product_flash_attention_for_cpu_backward, ops::native_layer_norm,
    ops::native_layer_norm_backward, ops::native_batch_norm, ops::native_batch_norm_backward,
    ops::native_group_norm, ops::native_group_norm_backward, ops::_softmax, ops::_safe_softmax,
    ops::_log_softmax, ops::_softmax_backward_data, ops::_log_softmax_backward_data,
    ops::nll_loss_forward, ops::nll_loss_backward, ops::add_Tensor, ops::add__Tensor,
    ops::add_Scalar, ops::add__Scalar, ops::sub_Tensor, ops::sub__Tensor, ops::rsub_Scalar,
    ops::mul_Tensor, ops::mul__Tensor, ops::mul_Scalar, ops::mul__Scalar, ops::div_Tensor,
    ops::div__Tensor, ops::div_Scalar, ops::div__Scalar, ops::pow_Tensor_Scalar, ops::neg, ops::exp,
    ops::log, ops::sqrt, ops::sqrt_, ops::rsqrt, ops::reciprocal, ops::sin, ops::cos, ops::abs,
    ops::tanh, ops::tanh_backward, ops::sigmoid, ops::sigmoid_backward, ops::silu, ops::silu_,
    ops::silu_backward, ops::gelu, ops::gelu_backward, ops::relu, ops::relu_,
    ops::threshold_backward, ops::addcmul_, ops::addcdiv_, ops::lerp__Scalar, ops::clamp,
    ops::clamp_, ops::eq_Scalar, ops::eq_Tensor, ops::ne_Scalar, ops::ge_Scalar, ops::gt_Scalar,
    ops::lt_Scalar, ops::le_Tensor, ops::bitwise_and_Tensor, ops::floor_divide, ops::where_self,
    ops::masked_fill_Scalar, ops::masked_fill__Scalar, ops::native_dropout,
    ops::native_dropout_backward, ops::bernoulli__float, ops::sum, ops::sum_dim_IntList, ops::mean,
    ops::mean_dim, ops::cumsum, ops::argmax, ops::topk, ops::sort, ops::all, ops::any,
    ops::linalg_vector_norm, ops::histc, ops::max_pool2d_with_indices,
    ops::max_pool2d_with_indices_backward, ops::embedding, ops::embedding_dense_backward,
    ops::index_select, ops::gather, ops::scatter_src, ops::scatter_add_, ops::index_add_,
    ops::index_Tensor, ops::index_put_, ops::_index_put_impl_, ops::copy_, ops::clone, ops::cat,
    ops::stack, ops::fill__Scalar, ops::zero_, ops::slice_backward, ops::select_backward,
    ops::constant_pad_nd, ops::_local_scalar_dense, ops::arange_start_out, ops::_fused_adam_,
    ops::_fused_adamw_, ops::_foreach_add__Scalar,
    // These are called inside other ops, where a boxed tap would box their arguments for nothing.
    ops::sum_IntList_out, ops::mean_out, ops::clamp_min, ops::clamp_min_, ops::add_out,
    ops::mul_out, ops::div_out, ops::fill__Tensor>;

}  // namespace

std::optional<c10::KernelFunction> typed_tap(const Tap& tap) {
  if (!tap.rule) return std::nullopt;
  for (const TypedOp& op : kTypedOps) {
    if (tap.name.name == op.name && tap.name.overload_name == op.overload) {
      return op.make_tap_function(tap);
    }
  }
  return std::nullopt;
}

}  // namespace flopsx
