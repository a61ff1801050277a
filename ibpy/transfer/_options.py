"""What the caller asked of `listen` or `connect`, checked once."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypedDict

from ibpy._errors import InvalidArgument
from ibpy._runtime import deadline_after
from ibpy._text import format_size, in_range
from ibpy._values import parse_size
from ibpy.transfer._frames import greeting
from ibpy.transfer._protocol import MIN_WINDOW, SLOTS
from ibpy.verbs import Device


class Options(TypedDict, total=False):
    """What both `listen` and `connect` take. The limits hold for each peer."""

    max_unread: int | str
    """How much of a peer's messages is held before they are received. By default 16 MiB."""
    max_alloc: int | str
    """The most that one `recv` or `get` allocates for its result. By default 4 GiB."""
    grace: float
    """Seconds in which the peer must let go of a buffer, or is disconnected. By default 5."""
    peer_timeout: float | None
    """Seconds of silence after which the peer counts as gone, or None. By default 10."""
    max_send_wr: int
    """The depth of the send queue, by default 1024. It limits no call."""
    provider: Literal["auto", "rdmacm", "socket"]
    device: Device | str | None
    secret: bytes | str | None
    retry_count: int
    pkey: int | str | None
    sl: int | None
    mtu: int | None
    ack_timeout: int | None
    flow_label: int | None
    """These nine are those of `ibpy.cm`."""


class Limits(NamedTuple):
    max_unread: int
    max_alloc: int
    grace: float
    peer_timeout: float


def split(options: Options) -> tuple[Limits, dict[str, Any]]:
    """Ours, and the keywords for `ibpy.cm`."""
    for name in options.keys() - Options.__annotations__.keys():
        names = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword argument {name!r}; the options are {names}")
    rest: dict[str, Any] = dict(options)
    limits = Limits(
        parse_size(rest.pop("max_unread", "16 MiB"), "max_unread"),
        parse_size(rest.pop("max_alloc", "4 GiB"), "max_alloc"),
        _seconds("grace", rest.pop("grace", 5)),
        _seconds("peer_timeout", rest.pop("peer_timeout", 10)),
    )
    if limits.max_unread < MIN_WINDOW:
        raise InvalidArgument(
            f"max_unread must be at least {format_size(MIN_WINDOW)}, not "
            f"{format_size(limits.max_unread)}"
        )
    rest["max_send_wr"] = in_range("max_send_wr", rest.get("max_send_wr", 1024), 2, 2**31 - 1)
    return limits, rest | {"max_recv_wr": SLOTS, "private_data": greeting()}


def _seconds(name: str, value: float | None) -> float:
    deadline_after(value, name)
    if value is not None and value <= 0:
        raise InvalidArgument(f"{name} must be more than 0 seconds, not {value}")
    return math.inf if value is None else value
