"""Tells a plan on the meta device from a real job that also made a dry run there."""

from flopsx.capture.assemble.rows import Rows
from flopsx.capture.modules.sites import Site

# With no weights to go by, fewer MACs than this on a real device are a plan's own bookkeeping.
_FEW_MACS = 10_000


def is_plan(rows: Rows, model: Site | None) -> bool:
    """Whether all that ran off the meta device is the small work that a plan has on the host.

    A dry run may be of any size, so the amount of work decides only when nothing else does.
    """
    lead = outside = 0
    sites = set()
    names = ("device", "dtype", "place", "phase", "macs", "flops", "bytes")
    for device, dtype, place, phase, macs, flops, moved in zip(
        *(rows.columns[name] for name in names), strict=True
    ):
        if dtype is None:  # a declared cost has no device of its own
            continue
        lead += flops + moved if device == "meta" else -flops - moved
        if device == "meta":
            continue
        if macs and phase == "backward":
            return False
        if place.branch.site is None:
            outside += macs
        elif macs:
            sites.add(place.branch.site)
    if any(site.weights and not _has_meta_weights(site) for site in sites):
        return False
    if model is not None and _has_meta_weights(model):
        return True
    return outside < _FEW_MACS and lead >= 0


def _has_meta_weights(site: Site) -> bool:
    module = site.module()
    return module is not None and any(each.is_meta for each in module.parameters())
