"""Ops whose arguments do not tell their cost, and which leave their arithmetic to other ops."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple


class Delegating(NamedTuple):
    family: str
    # Matches the ops that do its work, or is None if it has no arithmetic. With another back end,
    # the op launches a kernel that bypasses the dispatcher, and stays uncounted.
    inner: str | None


_EXPERTS = Delegating("product", r"fused_experts$|moe_wna16_|moe_mm$|fp4_group_mm$|_grouped_mm")
_COMMUNICATES = Delegating("communication", None)

DELEGATING = {
    **dict.fromkeys(
        ("vllm::unified_attention", "vllm::unified_attention_with_output"),
        Delegating(
            "attention", r"_fa\d_C::\w*fwd$|flash_attn\w*::\w*(forward|fwd)|paged_attention"
        ),
    ),
    "vllm::unified_kv_cache_update": Delegating("indexing", r"::reshape_and_cache"),
    "vllm::moe_forward": _EXPERTS,
    "vllm::moe_forward_shared": _EXPERTS,
    "vllm::all_reduce": _COMMUNICATES,
    "vllm::all_gather": _COMMUNICATES,
    "vllm::reduce_scatter": _COMMUNICATES,
    "_C_custom_ar::all_reduce": _COMMUNICATES,
    "symm_mem::multimem_all_reduce_": _COMMUNICATES,
    "symm_mem::two_shot_all_reduce_": _COMMUNICATES,
}


def settle_delegating(columns: dict[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    """Mark such an op as exact where its module counted an inner op for each of its calls."""
    if "uncounted" not in columns["accuracy"] or DELEGATING.keys().isdisjoint(columns["name"]):
        return columns
    branches = [place.branch for place in columns["place"]]
    rows = list(zip(columns["name"], columns["accuracy"], branches, columns["calls"], strict=True))
    accuracy = list(columns["accuracy"])
    names = set(filter(None, columns["name"]))
    for name in names & DELEGATING.keys():
        inner = DELEGATING[name].inner
        workers = {each for each in names if inner and re.search(inner, each)}
        surplus: Counter[Any] = Counter()  # of the inner ops' calls over this op's, by branch
        for each, kind, branch, calls in rows:
            if each == name:
                surplus[branch] -= calls
            elif each in workers and kind != "uncounted":
                surplus[branch] += calls
        for index, (each, kind, branch, _) in enumerate(rows):
            if each == name and kind == "uncounted" and not (inner and _sum(surplus, branch) < 0):
                accuracy[index] = "exact"
    return columns | {"accuracy": accuracy}


def _sum(amounts: Counter[Any], branch: Any) -> int:
    return amounts[branch] + sum(_sum(amounts, child) for child in branch.children.values())
