"""Hashes a sample of each plain weight, so that a merge can tell shards from replicas.

A weight is sampled as early as possible, when all ranks are still at the same step. A hash has 32
bits and covers at least 16 values, so the values cannot be recovered from it.
"""

import hashlib
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flopsx.capture.modules.contents import parameters_of
from flopsx.capture.modules.parameters import Weight
from flopsx.capture.modules.sites import Site, Sites
from flopsx.capture.modules.tree import Tree
from flopsx.result.node import Fingerprint

_FEWEST_VALUES, _MOST_VALUES = 16, 64
_NO_DIGEST = 0
_REPLICATED = -1  # on all ranks, as DistributedDataParallel guarantees


class Fingerprints:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._count = 0  # of sites, at the last sampling
        # Samples that are still on a device, each joined from those of several weights.
        self._pending: list[tuple[list[tuple[Weight, int]], torch.Tensor]] = []

    @property
    def has_new_sites(self) -> bool:
        return self._count != len(self._sites.modules)

    def sample(self, world_size: int) -> None:
        """Sample the weights that have no digest yet, without waiting for a device."""
        sites = list(self._sites.modules.values())
        self._count = len(sites)
        for site in sites:
            if site.wrapped and _replicates(site.module(), world_size):
                for _, weight in _parameters_below(site, self._sites):
                    weight.digest = _REPLICATED
        on_devices = defaultdict(list)
        for parameter, weight in (
            each for site in sites for each in _weights_with_parameters(site)
        ):
            if weight.digest is None and _is_plain(parameter):
                weight.digest = _NO_DIGEST
                if (values := _sample_of(parameter)) is None:
                    continue
                if values.is_cpu:
                    weight.digest = _digest_of(values.tolist())
                else:
                    on_devices[values.device, values.dtype].append((weight, values))
        for alike in on_devices.values():
            lengths = [(weight, len(values)) for weight, values in alike]
            self._pending.append((lengths, torch.cat([values for _, values in alike])))

    def collect(self) -> None:
        """Fetch the samples from the devices, which waits for them."""
        while self._pending:
            lengths, joined = self._pending.pop()
            values = iter(joined.tolist())
            for weight, length in lengths:
                digest = _digest_of([next(values) for _ in range(length)])
                weight.digest = digest if weight.digest == _NO_DIGEST else weight.digest


def fingerprints_of(tree: Tree) -> list[tuple[Fingerprint, ...]]:
    """Return the fingerprints of each branch's own weights."""
    numbers: dict[Weight, int] = {}

    def of(weight: Weight) -> Fingerprint:
        number, size = numbers.setdefault(weight, len(numbers)), weight.size
        active = size.params - round(size.inactive)
        return number, weight.digest or 0, size.params, size.trainable, active, size.bytes

    return [
        tuple(of(each) for each in site.weights.values() if each.digest not in (None, _REPLICATED))
        if (site := branch.site) and not branch.is_removed
        else ()
        for branch in tree.branches
    ]


def _replicates(module: nn.Module | None, world_size: int) -> bool:
    if not isinstance(module, DistributedDataParallel) or module.parameters_to_ignore:
        return False
    return bool(module.process_group.size() == world_size)


def _weights_with_parameters(site: Site) -> Iterator[tuple[nn.Parameter, Weight]]:
    """FSDP's weights have no holder. Their sizes are the logical ones, on every rank."""
    if site.weights and (module := site.module()) is not None:
        for name, weight in site.weights.items():
            if weight.holder and (parameter := parameters_of(module).get(name)) is not None:
                yield parameter, weight


def _parameters_below(root: Site, sites: Sites) -> Iterator[tuple[nn.Parameter, Weight]]:
    modules = () if (model := root.module()) is None else model.modules()
    for site in filter(None, map(sites.known, modules)):
        yield from _weights_with_parameters(site)


def _is_plain(parameter: nn.Parameter) -> bool:
    """A DTensor and a parameter of ZeRO-3 know their logical sizes."""
    is_wrapper = hasattr(parameter, "__tensor_flatten__") or hasattr(parameter, "ds_tensor")
    return not is_wrapper and not nn.parameter.is_lazy(parameter)


def _sample_of(parameter: nn.Parameter) -> torch.Tensor | None:
    """Return a view of evenly spaced values. An odd stride does not stay within one column."""
    count = parameter.numel()
    if count < _FEWEST_VALUES or parameter.is_meta or parameter.is_complex():
        return None
    stride = max(1, (count // _MOST_VALUES - 1) | 1)
    try:
        return parameter.detach().as_strided((min(count, _MOST_VALUES),), (stride,))
    except RuntimeError:  # such as for a sparse weight
        return None


def _digest_of(values: Sequence[float]) -> int:
    """A constant, such as a bias of zeros, is the same in its shards as in its replicas."""
    if len(set(values)) == 1:
        return _NO_DIGEST
    digest = hashlib.blake2s(struct.pack(f"<{len(values)}d", *values), digest_size=4).digest()
    return int.from_bytes(digest, "little") or 1
