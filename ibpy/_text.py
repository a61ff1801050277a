"""Reading numbers as people write them, and showing text that cannot be trusted."""

import operator
from typing import SupportsIndex

from ibpy._errors import InvalidArgument


def printable(text: str) -> str:
    """Escapes control characters, so that a name from the wire cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object, limit: int = 80) -> str:
    """The repr of a bad value, short enough for a one-line error."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def in_range(name: str, value: SupportsIndex, low: int, high: int) -> int:
    """Returns `value` as an int, or explains that it lies outside low..high (both included)."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {quoted(value)}") from None
    if not low <= number <= high:
        raise InvalidArgument(f"{name} must be from {low} to {high}, not {quoted(number)}")
    return number


def parse_int(name: str, value: int | str, low: int, high: int) -> int:
    """Reads a decimal or 0x-prefixed number within low..high."""
    if not isinstance(value, str):
        return in_range(name, value, low, high)
    text = value.strip().lower()
    try:
        number = int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        raise InvalidArgument(
            f"{name} must be a number such as 16 or 0x10, not {quoted(value)}"
        ) from None
    return in_range(name, number, low, high)


def format_size(size: int) -> str:
    """4096 gives "4 KiB"; a size that is not a whole number of units stays in bytes."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size and size % (1 << power) == 0:
            return f"{size >> power} {unit}"
    return f"{size} bytes"
