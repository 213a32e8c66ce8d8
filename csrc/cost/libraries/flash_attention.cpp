// FlashAttention 2 and 3, and vLLM's builds of them. An op's formula covers its whole call, so the
// op or the function that it wraps is not counted again.
#include "cost/libraries/formulas.h"

namespace flopsx::cost {

void add_flash_attention_rules(Rules& rules) {
  rules.add(
      "flash_attn::_flash_attn_forward flash_attn::_flash_attn_varlen_forward "
      "flash_attn_2_cuda::fwd flash_attn_2_cuda::varlen_fwd flash_attn_2_cuda::fwd_kvcache "
      "flash_attn_3::_flash_attn_forward flash_attn_3::fwd _vllm_fa2_C::varlen_fwd "
      "_vllm_fa3_C::fwd",
      flash_attention(Pass::forward));
  rules.add(
      "flash_attn::_flash_attn_backward flash_attn::_flash_attn_varlen_backward "
      "flash_attn_2_cuda::bwd flash_attn_2_cuda::varlen_bwd flash_attn_3::_flash_attn_backward "
      "flash_attn_3::bwd",
      flash_attention(Pass::backward));
  rules.add(Family::indexing,
            "flash_attn_3::get_scheduler_metadata _vllm_fa3_C::get_scheduler_metadata",
            {bytes_only, "seqused_k"});
}

}  // namespace flopsx::cost
