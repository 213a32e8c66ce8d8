"""Runs a decoder's attention as a fused kernel that knows its window and its part of the context.

Transformers would build a mask for a window, whose values the meta device does not have.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn

from flopsx.capture.meta.tensors import set_storage_bytes
from flopsx.facade import Profile
from flopsx.planning.strategies.blocks import text_config
from flopsx.planning.strategies.traffic import Exchange, Traffic
from flopsx.result.op import Op

_NAME = "flopsx"
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_POSITIONS = 2  # the axis of keys and values


def can_replace(model: Any) -> bool:
    """Whether the model is a decoder whose attention is causal, with at most a window."""
    if not (getattr(model, "_supports_attention_backend", False) and model.can_generate()):
        return False
    kinds = getattr(text_config(model.config), "layer_types", None) or ()
    is_plain = all(each in _PLAIN_LAYERS or "attention" not in each for each in kinds)
    return is_plain and not getattr(model.config, "is_encoder_decoder", False)


def window_of(model: Any) -> int | None:
    config = text_config(getattr(model, "config", None))
    window = getattr(config, "sliding_window", None)
    return window if isinstance(window, int) else None


class FusedAttention:
    """With `parts` above 1, each GPU has a part of the queries, and gathers all keys and values.

    The parts are interleaved, so that the causal mask removes the same share on every GPU.
    """

    def __init__(self, model: Any, parts: int, traffic: Traffic) -> None:
        import transformers

        self._parts, self._traffic = parts, traffic
        self._config = text_config(model.config)
        self._kinds = getattr(self._config, "layer_types", None)
        self._masked: dict[str, float] = {}  # the share of each module's scores
        self._attend = transformers.AttentionInterface()["sdpa"]
        transformers.AttentionInterface.register(_NAME, self._run)
        self._config._attn_implementation = _NAME

    def masked(self, profile: Profile) -> Profile:
        """Gives the ops the MACs that their masks remove, and forgets those shares."""
        shares, self._masked = self._masked, {}

        def change(op: Op) -> Op:
            if op.family != "attention" or op.module not in shares:
                return op
            return op._replace(masked_macs=round((op.macs or 0) * shares[op.module]))

        return dataclasses.replace(profile, ops=tuple(map(change, profile.ops)))

    def _run(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Any:
        queries = query.shape[_POSITIONS] * self._parts
        if self._parts > 1:
            key, value = (self._gathered(each, module) for each in (key, value))
        keys = key.shape[_POSITIONS]
        window = min(options.get("sliding_window") or self._window(module) or keys, keys)
        # The queries are the last positions. Those before `window` see fewer keys than that.
        early = max(0, window - 1 - (keys - queries))
        pairs = queries * window - early * (early + 1) // 2
        self._masked[self._traffic.names[module]] = 1 - pairs / (queries * keys)
        given = {name: options[name] for name in ("dropout", "scaling") if name in options}
        output = self._attend(module, query, key, value, None, is_causal=False, **given)
        for each in (key, value) if self._parts > 1 else ():
            # The backward pass gathers them again.
            set_storage_bytes(each, each.nbytes / self._parts)
        return output

    def _gathered(self, tensor: Tensor, module: nn.Module) -> Tensor:
        way = Exchange("context", self._parts, "all_gather", "reduce_scatter", _POSITIONS)
        again = Exchange("context", self._parts, None, "all_gather")
        return self._traffic.exchange(self._traffic.exchange(tensor, module, way), module, again)

    def _window(self, module: Any) -> int | None:
        if self._kinds and self._kinds[module.layer_idx] != "sliding_attention":
            return None
        return getattr(self._config, "sliding_window", None)
