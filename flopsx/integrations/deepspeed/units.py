"""Numbers as DeepSpeed spells them. Programs parse these strings, so their form is fixed."""

DEFAULT_PRECISION = 2

_SCALES = {"T": 1e12, "G": 1e9, "M": 1e6, "K": 1e3, "": 1, "m": 1e-3, "u": 1e-6}


def number_to_string(
    num: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    """Formats 1500 as "1.5 K" and 15 as "15 ". `units` forces a prefix, which scales if known."""
    if units is None:
        fitting = (prefix for prefix, scale in _SCALES.items() if abs(num) >= scale)
        units = next(fitting, "u" if num else "")
    scaled = round(num / _SCALES.get(units, 1), precision)
    return f"{scaled:g} {units}"


def macs_to_string(
    macs: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(macs, units, precision) + "MACs"


def flops_to_string(
    flops: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(flops, units, precision) + "FLOPS"


def bytes_to_string(b: float, units: str | None = None, precision: int = DEFAULT_PRECISION) -> str:
    return number_to_string(b, units, precision) + "B"


def duration_to_string(
    duration: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    return number_to_string(duration, units, precision) + "s"


def params_to_string(
    params_num: float, units: str | None = None, precision: int = DEFAULT_PRECISION
) -> str:
    """Formats a number of parameters, with "B" for billions: "7 B", not "7 G"."""
    text = number_to_string(params_num, "G" if units == "B" else units, precision)
    digits, _, prefix = text.partition(" ")
    return f"{digits} {'B' if prefix == 'G' else prefix}".rstrip()
