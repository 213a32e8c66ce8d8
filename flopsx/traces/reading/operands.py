"""Parses what a trace recorded of an op's arguments."""

import enum
import math
from typing import Any, NamedTuple

import msgspec


class Tensor(NamedTuple):
    """A trace has no dtype for a tensor in a list, and an old trace has no strides."""

    dtype: str | None
    sizes: tuple[int, ...]
    strides: tuple[int, ...] = ()


class Unknown(enum.Enum):
    """An argument whose value the trace does not have."""

    VALUE = enum.auto()
    LIST = enum.auto()


# None is also what a trace has for a string, a device or a generator.
Operand = Tensor | Unknown | tuple["Operand", ...] | bool | int | float | None


class Counted(NamedTuple):
    """The MACs, FLOPs, bytes and masked MACs of one call, and of what it computes again."""

    counts: tuple[int, int, int, int]
    recomputed: tuple[int, int, int, int]
    is_upper_bound: bool
    dtype: str | None
    shapes: tuple[tuple[int, ...], ...] | None


# Each dtype's size in bytes, and its names in C++ and in the records of collectives.
_DTYPES = {
    "float64": (8, "double"),
    "float32": (4, "float"),
    "float16": (2, "Half"),
    "bfloat16": (2, "BFloat16"),
    "int64": (8, "long int|long|long long|__int64"),
    "int32": (4, "int"),
    "int16": (2, "short int|short"),
    "int8": (1, "signed char|Char"),
    "uint64": (8, "long unsigned int|unsigned long|UInt64"),
    "uint32": (4, "unsigned int|UInt32"),
    "uint16": (2, "short unsigned int|unsigned short|UInt16"),
    "uint8": (1, "unsigned char|Byte"),
    "bool": (1, "bool"),
    "complex64": (8, "complex<float>|ComplexFloat"),
    "complex128": (16, "complex<double>|ComplexDouble"),
    "float8_e4m3fn": (1, "Float8_e4m3fn"),
    "float8_e4m3fnuz": (1, "Float8_e4m3fnuz"),
    "float8_e5m2": (1, "Float8_e5m2"),
    "float8_e5m2fnuz": (1, "Float8_e5m2fnuz"),
    "float8_e8m0fnu": (1, "Float8_e8m0fnu"),
    "float4_e2m1fn_x2": (1, "Float4_e2m1fn_x2"),
}
_BY_NAME = {each: dtype for dtype, (_, names) in _DTYPES.items() for each in names.split("|")}
_LISTS = ("TensorList", "GenericList", "ScalarList")
_FLAGS = {"True": True, "False": False}
_MOST_ELEMENTS = 1 << 62


def bytes_per_element(name: object) -> int | None:
    """Takes a dtype's name in torch, in C++, or in the record of a collective."""
    dtype = _BY_NAME.get(str(name)) or _BY_NAME.get(str(name).lower()) or str(name)
    return _DTYPES[dtype][0] if dtype in _DTYPES else None


def operands_of(inputs: tuple[bytes, ...]) -> tuple[Operand, ...] | None:
    """Takes the text of the sizes, types, values and strides. Returns None if it makes no sense."""
    try:
        sizes, *others = (msgspec.json.decode(each or b"[]") for each in inputs)
        padded = (each or [""] * len(sizes) for each in others)
        return tuple(_operand(*each) for each in zip(sizes, *padded, strict=True))
    except (msgspec.DecodeError, AttributeError, TypeError, ValueError):
        return None


def _operand(sizes: Any, kind: str, value: str, strides: Any) -> Operand:
    if dtype := _BY_NAME.get(kind.removeprefix("c10::")):
        if sizes and strides == []:
            return Unknown.VALUE  # a sparse tensor, whose number of values is not recorded
        return _tensor(dtype, sizes, strides)
    if value:
        return _value(value)
    if kind == "TensorList" and sizes:
        pairs = zip(sizes, strides or [()] * len(sizes), strict=True)
        return tuple(_tensor(None, *each) for each in pairs)
    return Unknown.LIST if kind in _LISTS else Unknown.VALUE if kind or sizes else None


def _tensor(dtype: str | None, sizes: Any, strides: Any) -> Tensor:
    is_strided = len(strides) == len(sizes)
    numbers = [*sizes, *(strides if is_strided else ()), math.prod(sizes)]
    if not all(type(each) is int and 0 <= each < _MOST_ELEMENTS for each in numbers):
        raise ValueError(sizes)
    return Tensor(dtype, tuple(sizes), tuple(strides) if is_strided else ())


def _value(text: str) -> Operand:
    if text.startswith("["):
        return tuple(_value(each.strip()) for each in text[1:-1].split(",") if each)
    if text in _FLAGS:
        return _FLAGS[text]
    try:
        return int(text) if text.removeprefix("-").isdecimal() else float(text)
    except ValueError:
        return Unknown.VALUE
