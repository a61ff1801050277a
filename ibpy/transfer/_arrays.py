"""Users' objects as bytes with a layout, and new arrays from a layout. NumPy is optional."""

from __future__ import annotations

import json
import operator
import re
import struct
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from ibpy._errors import InvalidArgument, ProtectionError
from ibpy._text import quoted
from ibpy.transfer._errors import NoSuchRow
from ibpy.transfer._frames import Layout
from ibpy.verbs._internal import ffi, require_plain_data, tensor_of, view_of

if TYPE_CHECKING:
    from ibpy.verbs._internal import Buffer

_NATIVE = "<" if sys.byteorder == "little" else ">"
_BYTES = "|u1"
_KIND_OF_FORMAT = {
    **dict.fromkeys("bhilqn", "i"),
    **dict.fromkeys("BHILQNc", "u"),
    **dict.fromkeys("efd", "f"),
    **dict.fromkeys(("Zf", "Zd"), "c"),
    "?": "b",
}
_KIND_OF_DLPACK_CODE = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_NAME_OF_DLPACK_CODE = {
    4: "bfloat16",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_PLAIN_DTYPE = re.compile(r"[<>|][biufcmMSUV]\d+(\[\w+\])?|b?float\w+", re.ASCII)


def bytes_of(buffer: Buffer) -> memoryview:
    """The object's own memory. Release it, so that the object can be resized or closed again."""
    if type(buffer) is bytes or type(buffer) is bytearray:
        return memoryview(buffer)
    return describe(buffer)[0]


def describe(buffer: Any) -> tuple[memoryview, Layout]:
    """As `bytes_of`, with the layout."""
    if (numpy := sys.modules.get("numpy")) and isinstance(buffer, (numpy.ndarray, numpy.generic)):
        layout = Layout(_name_of_dtype(buffer.dtype), buffer.itemsize, buffer.shape)
        if not buffer.flags.c_contiguous:
            raise _has_gaps()
        # Dates and bfloat16 have no buffer format, but their bytes do.
        return memoryview(
            numpy.frombuffer(buffer, numpy.uint8) if buffer.nbytes else bytearray()
        ), layout
    if tensor := tensor_of(buffer):
        kind = _KIND_OF_DLPACK_CODE.get(tensor.code, "V")
        dtype = _NAME_OF_DLPACK_CODE.get(tensor.code) or _type_string(kind, tensor.itemsize)
        return tensor.view, Layout(dtype, tensor.itemsize, tensor.shape)
    with view_of(buffer) as view:
        require_plain_data(view)
        if view.nbytes and not view.c_contiguous:
            raise _has_gaps()
        layout = Layout(
            _name_of_format(view.format, view.itemsize), view.itemsize, view.shape or ()
        )
        return view.cast("B") if view.nbytes else memoryview(bytearray()), layout


def require_writable(view: memoryview, what: str) -> None:
    if view.readonly:
        raise ProtectionError(f"{what} is read-only; pass a bytearray or a writable array")


def _has_gaps() -> InvalidArgument:
    return InvalidArgument(
        "the array has gaps or is not in C order; pass a contiguous one, such as "
        "numpy.ascontiguousarray(array)"
    )


def _type_string(kind: str, itemsize: int, order: str = _NATIVE) -> str:
    return f"{'|' if itemsize == 1 or kind == 'V' else order}{kind}{itemsize}"


def _name_of_format(format: str, itemsize: int) -> str:
    order = {"<": "<", ">": ">", "!": ">"}.get(format[0], _NATIVE)
    return _type_string(_KIND_OF_FORMAT.get(format.lstrip("@=<>!"), "V"), itemsize, order)


@lru_cache(maxsize=64)
def _name_of_dtype(dtype: Any) -> str:
    if dtype.hasobject:
        raise InvalidArgument(
            "the array holds pointers to Python objects; use an array of plain numbers"
        )
    if dtype.names is not None:
        with suppress(ValueError, TypeError):  # fields that overlap, or carry metadata
            return json.dumps(dtype.descr)
    return str(dtype.name if dtype.isbuiltin == 2 else dtype.str)  # 2 is another package's


def new_message(size: int) -> tuple[bytes, memoryview]:
    """Bytes that nobody has seen yet, and a view through which to fill them."""
    message = bytes(size)
    return message, memoryview(ffi.buffer(ffi.from_buffer(message)))


def new_array(layout: Layout) -> tuple[Any, memoryview]:
    """A NumPy array or else a memoryview, and its bytes."""
    if numpy := _numpy():
        try:
            array = numpy.empty(layout.shape, _dtype(layout.dtype, layout.itemsize))
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"NumPy cannot hold a {_shown(layout)}: {error}") from None
        return array, memoryview(
            numpy.frombuffer(array, numpy.uint8) if array.nbytes else bytearray()
        )
    memory = bytearray(layout.nbytes)
    for format in "BbHhIiQqfd?":
        if memory and _name_of_format(format, struct.calcsize(format)) == layout.dtype:
            with suppress(TypeError, ValueError):
                typed = memoryview(memory).cast(format, layout.shape)  # type: ignore[call-overload]
                return typed, memoryview(memory)
    return memoryview(memory), memoryview(memory)


@cache
def _numpy() -> Any:
    with suppress(ImportError):
        import numpy

        return numpy
    return None


def _dtype(name: str, itemsize: int) -> Any:
    """What NumPy does not know comes as unsigned integers. The name is the peer's word."""
    with suppress(ValueError, TypeError, LookupError, RecursionError, OverflowError):
        return _parse_dtype(name, itemsize)
    return f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"


@lru_cache(maxsize=64)
def _parse_dtype(name: str, itemsize: int) -> Any:
    description = _description(json.loads(name) if name.startswith("[") else name)
    dtype = _numpy().lib.format.descr_to_dtype(description)
    if dtype.itemsize != itemsize or dtype.hasobject:
        raise ValueError
    return dtype


def _description(parsed: Any) -> Any:
    """From JSON back to NumPy's tuples, with nothing but plain types."""
    if isinstance(parsed, str):
        if not _PLAIN_DTYPE.fullmatch(parsed):
            raise ValueError
        return parsed
    return [
        (name if isinstance(name, str) else tuple(name), _description(dtype), *map(tuple, shape))
        for name, dtype, *shape in parsed
    ]


def row_numbers(rows: Any) -> Sequence[int]:
    """A copy, so that it cannot change while the rows move."""
    if isinstance(rows, range):
        return rows
    listed = rows.tolist() if hasattr(rows, "tolist") else rows
    if isinstance(listed, Iterable) and not isinstance(listed, str | bytes):
        numbers = list(listed)
        kinds = set(map(type, numbers))
        if kinds <= {int}:
            return numbers
        if bool not in kinds:
            with suppress(TypeError):
                return list(map(operator.index, numbers))
    raise TypeError(f"rows must be integers in a list, a range or an array, not {quoted(rows)}")


def select(name: str, layout: Layout, rows: Sequence[int]) -> Layout:
    """The layout of those rows, side by side."""
    if not layout.shape:
        raise NoSuchRow(f"{name!r} is a scalar, and has no rows; leave rows= out")
    count, *rest = layout.shape
    ends = (rows[0], rows[-1]) if rows and isinstance(rows, range) else rows
    for row in (min(ends), max(ends)) if rows else ():
        if not 0 <= row < count:
            raise NoSuchRow(f"{name!r} has {count} rows, counted from 0, and no row {quoted(row)}")
    return Layout(layout.dtype, layout.itemsize, (len(rows), *rest))


def require_match(name: str, theirs: Layout, what: str, ours: Layout) -> None:
    """Nothing is converted. Plain bytes match any type, and a flat array any shape."""
    if ours == theirs:
        return
    same_type = ours.dtype == theirs.dtype or _stands_in(ours, theirs) or _stands_in(theirs, ours)
    axes = [[length for length in each.shape if length != 1] for each in (ours, theirs)]
    same_shape = axes[0] == axes[1] or len(ours.shape) == 1 or len(theirs.shape) == 1
    untyped = any(each.dtype == _BYTES and len(each.shape) == 1 for each in (ours, theirs))
    if ours.nbytes != theirs.nbytes or not (untyped or (same_type and same_shape)):
        raise InvalidArgument(
            f"{what} is a {_shown(ours)}, but what it must match in {name!r} is a {_shown(theirs)}"
        )


def _stands_in(unsigned: Layout, named: Layout) -> bool:
    """`get` gives bfloat16 and its like as unsigned integers, so those may go back."""
    return named.dtype[:1].isalpha() and unsigned.dtype == _type_string("u", named.itemsize)


def _shown(layout: Layout) -> str:
    return f"{quoted(layout.shape)} array of {quoted(layout.dtype)} ({quoted(layout.nbytes)} bytes)"
