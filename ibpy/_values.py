"""Reads values as people type them. Every command shares these parsers.

A quantity is a number and an optional unit. Units go by the custom of RDMA tools, not by SI: 4k is
4096 bytes, and 500m is 500 Mbit/s. Each refusal shows a spelling that works.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, parse_int, quoted

MAX_SECONDS = 1e9

_MAX_LENGTH = 64
_UNIT_CHARACTERS = "abcdefghijklmnopqrstuvwxyzμ%/"

_NANOSECONDS = {
    unit: nanoseconds
    for units, nanoseconds in {
        "ns nsec nanosecond nanoseconds": 1,
        "us μs usec microsecond microseconds": 10**3,
        "ms msec millisecond milliseconds": 10**6,
        "s sec secs second seconds": 10**9,
        "m min mins minute minutes": 60 * 10**9,
        "h hr hrs hour hours": 3600 * 10**9,
        "d day days": 86400 * 10**9,
    }.items()
    for unit in units.split()
}
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_BITS_A_SECOND = {
    prefix + suffix: 1000**power
    for power, prefix in enumerate(["", *"kmgt"])
    for suffix in ("", "b", "bit", "bits", "bps", "b/s", "b/sec", "bit/s", "bits/s", "bits/sec")
}


def parse_duration(value: float | str, name: str = "a duration") -> float:
    """Reads seconds: 5, "10ms", "2 min" or "1m30s"."""
    text = str(value)
    if bare := _quantity(text, {"": 1}):
        seconds = float(bare[0])
    else:
        parts = [_quantity(part, _NANOSECONDS) for part in _parts(text)]
        nanoseconds = sum(number * unit for number, unit in filter(None, parts))
        seconds = nanoseconds / 1e9 if parts and all(parts) else -1
    if not 0 <= seconds <= MAX_SECONDS:
        raise _refusal(name, "seconds, or a time such as 10ms, 5s or 2m", value)
    return seconds


def parse_share(value: float | str, name: str = "a share") -> float:
    """Reads a part of a whole, from 0 to 1: 0.01 or "1%"."""
    found = _quantity(str(value), {"": 1, "%": 100})
    if not found or found[0] > found[1]:
        raise _refusal(name, "from 0 to 1, or a percentage such as 1%", value)
    return found[0] / found[1]


def parse_size(value: int | str, name: str = "size") -> int:
    """Reads bytes: 4096, "0x1000", "4k", "4 KiB" or "1.5M". Every prefix is a power of 1024."""
    if not isinstance(value, str) or value.strip().lower().startswith("0x"):
        return parse_int(name, value, 0, 2**63 - 1)
    found = _quantity(value, _BYTES)
    if not found or (size := found[0] * found[1]) % 1:
        raise _refusal(name, "a whole number of bytes such as 4096, 64k or 1MiB", value)
    return in_range(name, int(size), 0, 2**63 - 1)


def parse_rate(value: float | str, name: str = "rate", *, bare: float = 1) -> float:
    """Reads bits a second: "1e8", "40G" or "2.5 Gbit/s". A number alone is in units of `bare`."""
    text = str(value)
    means_bytes = "B" in text and "bit" not in text.lower()
    if means_bytes or not (found := _quantity(text, _BITS_A_SECOND | {"": bare})):
        raise _refusal(name, "bits a second, such as 500M, 40G or 2.5Gbit/s", value)
    return float(found[0] * found[1])


def parse_name(text: str, choices: Collection[str], name: str) -> str:
    """Returns the choice that `text` spells, in any letter case and with _ or -."""
    if (choice := respell(text, choices)) in choices:
        return choice
    shown = ", ".join(list(choices)[:16]) + ", ..." * (len(choices) > 16)
    raise _refusal(name, f"one of {shown}", text)


def respell(text: str, known: Collection[str]) -> str:
    """Like `parse_name`, but leaves a name that is not known as it is."""
    if text in known:
        return text
    wanted = normalize_name(str(text))
    return next((name for name in known if normalize_name(name) == wanted), text)


def normalize_name(text: str) -> str:
    return text.strip().casefold().replace("_", "-")


def _quantity(text: str, units: Mapping[str, float]) -> tuple[float, float] | None:
    """The number, which is finite and not negative, and what its unit is worth."""
    text = text.strip().casefold()
    digits = text.rstrip(_UNIT_CHARACTERS)
    unit = units.get(text[len(digits) :])
    if unit is None or len(text) > _MAX_LENGTH:
        return None
    try:
        number = int(digits) if digits.isdigit() else float(digits)  # an int keeps every digit
    except ValueError:
        return None
    return (number, unit) if 0 <= number < 1e30 else None


def _parts(text: str) -> list[str]:
    """Splits "1m30s" after each unit. The e of 1e3 is not one."""
    return re.split(r"(?<=[smhdcn])\s*(?=\d)", text.casefold()) if len(text) <= _MAX_LENGTH else []


def _refusal(name: str, wanted: str, value: object) -> InvalidArgument:
    return InvalidArgument(f"{name} must be {wanted}, not {quoted(value)}")
