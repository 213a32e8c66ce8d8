"""Other libraries' ops and functions on a device: their time, and their lengths in its memory."""

import torch

from tests.counting.libraries import extension, library_op
from tests.counting.masks import kept, offsets
from tests.device.common import ms, observe
from tests.device.test_on_lengths import packed  # noqa: F401


def test_a_wrapped_function_has_its_kernels_time_and_its_real_lengths(sim, packed):  # noqa: F811
    q, cache = (torch.empty(2, n, 2, 8, device=packed.device) for n in (1, 64))
    tensors = q, cache, cache, None, None, packed.hold([10, 4]), *[None] * 7
    with extension("flash_attn_2_cuda", fwd_kvcache=lambda *_: sim.launch_unseen(7)) as flash:
        (op,) = observe(sim, lambda: flash.fwd_kvcache(*tensors, 0.1, False, -1, -1)).ops
    assert (op.macs, op.accuracy, op.device) == (2 * 14 * 16, "exact", packed.device.type)
    assert op.seconds == ms(7)
    assert packed.copies == [True]


def test_a_window_that_is_a_list_outlives_the_call(sim, packed):  # noqa: F811
    schema = (
        "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal, "
        "int[] window_size) -> ()"
    )
    x, starts = torch.empty(9, 2, 8, device=packed.device), packed.hold(offsets([7, 2]))
    given = {"q": x, "k": x, "v": x, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
    with library_op("flash_attn_3::_flash_attn_forward", schema, key=packed.key) as call:
        (op,) = observe(sim, lambda: call(**given, window_size=[1, 0])).ops
    seen = sum(kept(n, n, at_end=True, before=1, after=0) for n in (7, 2))
    assert (op.macs, op.masked_macs, op.accuracy) == (53 * 32, (53 - seen) * 32, "exact")


def test_the_routers_choices_are_copied_without_a_wait(sim, packed):  # noqa: F811
    schema = "(Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_ids) -> ()"
    sizes = {"hidden_states": (2, 64), "w1": (8, 32, 64), "w2": (8, 64, 16)}
    given = {name: torch.empty(each, device=packed.device) for name, each in sizes.items()}
    given["topk_ids"] = chosen = torch.empty(2, 2, dtype=torch.int32, device=packed.device)
    packed._contents[chosen] = torch.tensor([[0, 5], [5, 0]], dtype=torch.int32)
    with library_op("vllm::fused_experts", schema, key=packed.key) as call:
        (op,) = observe(sim, lambda: call(**given)).ops
    assert (op.macs, op.accuracy) == (4 * 3 * 64 * 16, "exact")
    assert op.bytes == 4 * (2 * 64 + 4 + 2 * 3 * 64 * 16)
