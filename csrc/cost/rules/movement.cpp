// Ops that move, select or generate data: they have bytes and no FLOPs. Ops that do no work of
// their own are listed here too.
#include "cost/rule.h"

namespace flopsx::cost {

void add_movement_rules(Rules& rules) {
  rules.add(
      "clone cat stack _stack _chunk_cat block_diag repeat repeat_interleave roll rot90 flip tril "
      "triu diag_embed constant_pad_nd im2col channel_shuffle native_channel_shuffle pixel_shuffle "
      "pixel_unshuffle select_scatter slice_scatter diagonal_scatter as_strided_scatter complex "
      "lu_unpack _reshape_copy "
      "_local_scalar_dense _pack_padded_sequence _pin_memory _foreach_clone int_repr "
      "_make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor quantized::cat "
      "quantized::cat_out quantized::cat_relu quantized::cat_relu_out",
      {bytes_only});

  rules.add(Family::pointwise, "where masked_fill", {bytes_only});
  rules.add(Family::indexing, "index_fill masked_scatter masked_scatter_backward", {bytes_only});
  rules.add(Family::resampling, "max_unpool2d max_unpool3d", {bytes_only});
  // The gradient of a slice is a tensor of zeros with the slice's gradient in it.
  rules.add(Family::fill, "select_backward slice_backward diagonal_backward", {bytes_only});

  // Changes of layout.
  rules.add(
      "_to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce "
      "_to_sparse_semi_structured _sparse_semi_structured_tile _sparse_semi_structured_apply "
      "_sparse_semi_structured_apply_dense _cslt_compress sparse_mask _sparse_mask_projection "
      "_sparse_sum_backward _spdiags _convert_indices_from_coo_to_csr "
      "_convert_indices_from_csr_to_coo to_padded_tensor _nested_from_padded "
      "_nested_from_padded_and_nested_example _nested_from_padded_tensor _nested_tensor_from_mask "
      "_nested_tensor_from_tensor_list _nested_select_backward _nested_sum_backward "
      "_jagged_to_padded_dense_forward _padded_dense_to_jagged_forward to_mkldnn _mkldnn_transpose "
      "mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight _convert_weight_to_int4pack "
      "_convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight _cudnn_rnn_flatten_weight",
      {bytes_only});

  // These overwrite their first argument, or take only its shape.
  constexpr Rule kOverwrites{bytes_only, {}, 0, 0, "self"};
  rules.add("copy _foreach_copy copy_sparse_to_sparse", kOverwrites);
  rules.add(Family::fill, "fill zero _foreach_zero", kOverwrites);
  rules.add(Family::dropout, "bernoulli_ _fill_mem_eff_dropout_mask", kOverwrites);
  rules.add(Family::random,
            "uniform normal_ normal_functional random exponential cauchy geometric log_normal "
            "_philox_normal _philox_uniform _philox_randint",
            kOverwrites);

  rules.add(Family::dropout, "bernoulli", {bytes_only});
  rules.add(Family::random,
            "normal poisson binomial _standard_gamma _sample_dirichlet _philox_key_split "
            "_philox_key_fold_in randperm",
            {bytes_only});
  rules.add(Family::fill, "arange range linspace logspace eye tril_indices triu_indices",
            {bytes_only});
  rules.add("_copy_from _copy_from_and_resize", {bytes_only});
  rules.add(Family::linalg, "_linalg_check_errors", {bytes_only});

  // Allocations and factories, whose fill or copy is an op of its own.
  rules.add(
      "empty empty_like empty_permuted empty_quantized empty_strided new_empty new_empty_strided "
      "new_full new_ones new_zeros full full_like ones ones_like zeros zeros_like rand rand_like "
      "randn randn_like randint randint_like scalar_tensor from_file _to_copy bartlett_window "
      "blackman_window hamming_window hann_window kaiser_window fft_fftfreq fft_rfftfreq "
      "_efficientzerotensor _empty_affine_quantized _empty_per_channel_affine_quantized "
      "_new_zeros_with_same_feature_meta _cudnn_init_dropout_state sparse_coo_tensor "
      "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors resize resize_as "
      "resize_as_sparse _resize_output sparse_resize sparse_resize_and_clear set _lazy_clone "
      "shallow_copy_data inductor::resize_storage_bytes",
      {});

  // Views that their schemas do not mark as such, and questions about a tensor.
  rules.add(
      "_unsafe_view unsafe_split unsafe_split_with_sizes _mkldnn_reshape lift _coalesced "
      "inductor::_reinterpret_tensor inductor::_alloc_from_pool quantized::dropout record_stream "
      "is_pinned is_same_size is_set_to is_coalesced _has_same_storage_numel _nnz dense_dim "
      "sparse_dim _dimI _dimV qscheme q_scale q_zero_point q_per_channel_axis "
      "q_per_channel_scales q_per_channel_zero_points _fused_sdp_choice _use_cudnn_ctc_loss "
      "_use_miopen_ctc_loss _nested_tensor_size _nested_tensor_strides "
      "_nested_tensor_storage_offsets _nested_tensor_from_mask_left_aligned "
      "_nested_compute_contiguous_strides_offsets _nested_get_jagged_dummy _nested_get_lengths "
      "_nested_get_offsets _nested_get_ragged_idx _nested_get_min_seqlen _nested_get_max_seqlen "
      "_assert_async _assert_tensor_metadata _functional_assert_async _functional_assert_scalar "
      "_functional_sym_constrain_range _functional_sym_constrain_range_for_size "
      "_validate_compressed_sparse_indices mkldnn::data_ptr mkldnn::_nbytes "
      "mkldnn::_get_mkldnn_serialized_md",
      {});

  // Helpers of torch.distributed, around collectives that have rows of their own.
  rules.add(
      "_c10d_functional::_wrap_tensor_autograd _c10d_functional::batch_p2p_ops "
      "fsdp::all_gather_copy_in fsdp::split_with_sizes_copy fsdp::chunk_cat fsdp::copy "
      "fsdp::record_grad_output_stream",
      {});
  // On a GPU these are single kernels, with no inner ops.
  rules.add("fsdp::chunk_cat_mixed_dtype", {bytes_only});
  rules.add("fsdp::_all_gather_copy_out", {bytes_only, {}, 0, 0, "self"});
}

}  // namespace flopsx::cost
