"""What an agent hands to the router: itself, and each request."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy.mad._rmpp import RmppLimits
from ibpy.mad._transports.base import Registration
from ibpy.mad._wire import Address, Mad

Handler = Callable[[Mad, Address], object]

MAX_TIMEOUT = 3600.0


def checked_timeout(timeout: float) -> float:
    if not 0 < timeout <= MAX_TIMEOUT:
        raise InvalidArgument(
            f"timeout must be above 0 and at most {MAX_TIMEOUT:g} seconds, not {quoted(timeout)}"
        )
    return timeout


@dataclass(eq=False, slots=True)
class Route:
    """The router's side of an agent."""

    registration: Registration
    handle: int
    on_request: Handler | None = None
    on_unmatched: Handler | None = None
    limits: RmppLimits = field(default_factory=RmppLimits)


@dataclass(eq=False, slots=True)
class Request:
    """A MAD that awaits a response. `done` gets the request, with `response` or `error` set."""

    route: Route
    message: bytes
    to: Address
    done: Callable[[Request], object]
    tid: int | None
    timeout: float
    retries: int = 0
    context: Any = None
    """The caller's own."""

    # The router fills in the rest.
    response: bytes = b""
    by_rmpp: bool = False
    """Whether `response` came by a valid RMPP transfer."""
    round_trip: float = 0.0
    error: Exception | None = None
    deadline: float = math.inf
