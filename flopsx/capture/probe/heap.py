"""Finds classes and objects that the program made before the profile could be told of them."""

import gc
from typing import TypeVar

_Object = TypeVar("_Object")


def with_subclasses(base: type[_Object]) -> list[type[_Object]]:
    kinds = [base]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds


def instances_of(base: type[_Object]) -> list[_Object]:
    """Search the whole heap, which is slow. Use it only where torch offers no hook or registry."""
    referrers = gc.get_referrers(*set(with_subclasses(base)))
    # isinstance() would read __class__, which runs the code of proxies and lazy modules.
    return [each for each in referrers if issubclass(type(each), base)]
