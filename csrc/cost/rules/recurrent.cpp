// Recurrent layers and cells that run as one op.
#include "cost/rule.h"
#include "cost/rules/per_element.h"

namespace flopsx::cost {
namespace {

struct Cell {
  unsigned gates;
  unsigned flops;  // per hidden unit and time step, not counting the matrix multiplications
};

// Each gate has two biases and the sum of its two products. Then come the activations and the
// state update.
constexpr Cell kPlain{1, 3 + 1};
constexpr Cell kLstm{4, 4 * 3 + 3 * kSigmoidFlops + 2 + 4};
constexpr Cell kGru{3, 3 * 3 + 2 * kSigmoidFlops + 1 + 4};

// cuDNN, MIOpen and oneDNN number their modes alike.
Cell cell_of_mode(const Operand& mode) {
  return mode.count() == 2 ? kLstm : mode.count() == 3 ? kGru : kPlain;
}

struct Network {
  Cell cell;
  Count hidden;
  Count projection = 0;
  Count layers = 1;
  Count directions = 1;
};

// Batched or packed, the input has one row for each time step that is really computed.
// Returns the elements of the weight matrices.
Count add_passes(const Operand& input, const Network& net, unsigned passes, Cost& cost) {
  const Count state = net.projection ? net.projection : net.hidden;
  const Count inputs = input.size(-1) + (net.layers - 1) * net.directions * state;
  const Count weights = net.cell.gates * net.hidden * (inputs + net.layers * state) +
                        net.layers * net.hidden * net.projection;
  const Count steps = input.leading(1) * net.directions;
  cost.macs = passes * steps * weights;
  cost.other_flops = passes * steps * net.layers * net.hidden * net.cell.flops;
  return weights * net.directions;
}

// Operands: input, mode, hidden_size, num_layers, bidirectional, proj_size, output_mask. The
// factor is 1 forward. Backward it is 2: the gradients of the data, and of the weights if wanted.
void stacked_layers(const Call& call, Cost& cost) {
  const Network net{cell_of_mode(call[1]), call[2].count(), call[5].is_set() ? call[5].count() : 0,
                    call[3].count(), call[4].is_set() ? 2u : 1u};
  const bool frozen = !call[6].list().empty() && !call[6].item(3).is_set();
  add_passes(call[0], net, frozen ? 1 : call.factor, cost);
}

// oneDNN is called once for each layer and direction.
void single_layer(const Call& call, Cost& cost) {
  add_passes(call[0], {cell_of_mode(call[1]), call[2].count()}, call.factor, cost);
}

// Operands: input, hx, num_layers, bidirectional, weights. The weights are opaque, so the hidden
// size is read from the state.
template <const Cell& kCell>
void sized_by_state(const Call& call, Cost& cost) {
  const Operand& state = call[1].is_tensor() ? call[1] : call[1].item(0);
  const Network net{kCell, state.size(-1), 0, call[2].is_set() ? call[2].count() : 1,
                    call[3].is_set() ? 2u : 1u};
  const Operand& weights = call[4].list().empty() ? call[4] : call[4].item(0);
  cost.bytes += add_passes(call[0], net, call.factor, cost) * weights.packed_width;
}

}  // namespace

void add_recurrent_rules(Rules& rules) {
  constexpr auto stacked =
      "input mode hidden_size num_layers bidirectional proj_size? output_mask?";
  rules.add("_cudnn_rnn miopen_rnn", {stacked_layers, stacked, 1, 1, "weight_buf"});
  rules.add("_cudnn_rnn_backward miopen_rnn_backward",
            {stacked_layers, stacked, 2, 1, "weight_buf"});
  rules.add("mkldnn_rnn_layer", {single_layer, "input mode hidden_size", 1, 1});
  rules.add("mkldnn_rnn_layer_backward", {single_layer, "input mode hidden_size", 2, 1});

  constexpr auto by_state = "input|data hx num_layers? bidirectional? params|w_ih?";
  rules.add("_lstm_mps quantized_lstm quantized::quantized_lstm_cell_dynamic",
            {sized_by_state<kLstm>, by_state, 1, 1});
  rules.add("lstm_mps_backward", {sized_by_state<kLstm>, by_state, 2, 1});
  rules.add("quantized_gru quantized::quantized_gru_cell_dynamic",
            {sized_by_state<kGru>, by_state, 1, 1});
  rules.add("quantized::quantized_rnn_relu_cell_dynamic quantized::quantized_rnn_tanh_cell_dynamic",
            {sized_by_state<kPlain>, by_state, 1, 1});

  constexpr auto pointers = "packed_ih packed_hh";  // to packed copies of w_ih and w_hh
  rules.add("quantized_lstm_cell", {sized_by_state<kLstm>, by_state, 1, 1, pointers});
  rules.add("quantized_gru_cell", {sized_by_state<kGru>, by_state, 1, 1, pointers});
  rules.add("quantized_rnn_relu_cell quantized_rnn_tanh_cell",
            {sized_by_state<kPlain>, by_state, 1, 1, pointers});

  // The fused cells take the results of matrix multiplications that are counted separately.
  rules.add("_thnn_fused_lstm_cell", {per_operand_element, "cx", kLstm.flops});
  rules.add("_thnn_fused_lstm_cell_backward_impl", {per_operand_element, "cx", 2 * kLstm.flops});
  rules.add("_thnn_fused_gru_cell", {per_operand_element, "hx", kGru.flops});
  rules.add("_thnn_fused_gru_cell_backward", {per_operand_element, "grad_hy", 2 * kGru.flops});
}

}  // namespace flopsx::cost
