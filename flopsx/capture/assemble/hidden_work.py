"""Finds linear, convolution and attention modules whose matrix multiplications were not seen."""

import re
from collections import Counter
from collections.abc import Iterator

from torch import nn

from flopsx.capture.assemble.rows import Rows
from flopsx.capture.modules.sites import Site
from flopsx.capture.modules.tree import Branch
from flopsx.result.caveat import HIDDEN_WORK, Caveat, Kind

_NO_PRODUCTS = Kind(
    HIDDEN_WORK,
    "{subject} ran, but no matrix multiplication was seen in it. If its kernel bypasses the "
    "dispatcher, its MACs are missing: declare them with flopsx.region().",
)

_LAYERS = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd)
_ROLE_IN_CLASS_NAME = re.compile(r"(?P<attention>(?:Attention|Attn|MHA)\d*$)|Linear|Conv")
# Another library's layer has one of these attributes, which a PiecewiseLinear, say, lacks.
_SIZES = ("in_features", "infeatures", "input_size", "nf", "kernel_size")
# These attributes tell real attention from a gate such as ChannelAttention.
_HEADS = ("num_heads", "n_heads", "n_head", "heads", "num_attention_heads", "head_dim", "head_size")
_QUERIES = re.compile(r"(?i)(to_|w_?)?(q|qkv|query.*)(_\w+)?|c_attn|in_proj")


def hidden_work(rows: Rows, dry_run: Rows | None) -> Iterator[Caveat]:
    if not rows.counted:
        return
    columns = (rows.columns[name] for name in ("place", "macs", "shapes", "accuracy"))
    multiplied = {
        place.branch
        for place, macs, shapes, kind in zip(*columns, strict=True)
        if macs or (shapes and kind != "collective")  # an empty batch has no MACs
    }
    if dry_run:
        multiplied.update(place.branch for place in dry_run.columns["place"])
    called = dict.fromkeys(
        place.branch
        for place, _, calls in rows.accounts()
        if calls and place.is_call and place.branch not in multiplied
        if not (place.regions and any(region.declares_cost for region in place.regions))
    )
    roles: dict[str, str | None] = {}

    def role(branch: Branch) -> str | None:
        site = branch.site
        if site and site.type not in roles:
            roles[site.type] = _role_of(site)
        return roles[site.type] if site else None

    def is_hidden(branch: Branch) -> bool:
        """Whether nothing below has multiplied. For attention, its projections do not count."""
        pending = [branch]
        while pending:
            if (below := pending.pop()) in multiplied:
                return False
            children = below.children.values()
            pending += (each for each in children if (role(branch), role(each)) != _PROJECTION)
        return True

    hidden = [branch for branch in called if role(branch) and is_hidden(branch)]
    first = {branch.site.type: branch for branch in reversed(hidden) if branch.site}
    for kind, count in Counter(branch.site.type for branch in hidden if branch.site).items():
        more = f" and {count - 1:,} more" if count > 1 else ""
        yield _NO_PRODUCTS(f"{kind} ({first[kind].name or 'the top module'}{more})", count)


_PROJECTION = ("attention", "layer")


def _role_of(site: Site) -> str | None:
    module = site.module()
    if isinstance(module, _LAYERS):
        return "layer"
    if isinstance(module, nn.MultiheadAttention):
        return "attention"
    match = _ROLE_IN_CLASS_NAME.search(site.type)
    if match is None:
        return None
    fields = {} if module is None else vars(module)
    if match["attention"]:
        has_heads = any(name in fields for name in _HEADS)
        is_real = has_heads or not site.children or any(map(_QUERIES.fullmatch, site.children))
        return "attention" if is_real else None
    return "layer" if any(name in fields for name in _SIZES) else None
