"""What the parts of one interface share."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Protocol

from ibpy._errors import Error
from ibpy._text import printable
from ibpy.ipoib._addresses import LinkAddress
from ibpy.ipoib._datapath import Datapath
from ibpy.ipoib._loop import Loop
from ibpy.ipoib._settings import Settings
from ibpy.ipoib._workers import Workers
from ibpy.verbs import Device

FAILURES = (Error, OSError)
"""What a fabric may raise at any time. The link outlives these."""


class Log(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Puts the interface's name first, and keeps text from the wire harmless."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger("ibpy.ipoib"))
        self._interface = name

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if self.isEnabledFor(level):
            text = str(msg) % tuple(describe(a) if isinstance(a, OSError) else a for a in args)
            self.logger.log(level, "%s: %s", self._interface, printable(text), **options)


def describe(error: BaseException) -> str:
    """An exception's message, without "[Errno 19]"."""
    return getattr(error, "strerror", None) or str(error)


@dataclass(frozen=True, slots=True)
class Context:
    settings: Settings
    device: Device
    datapath: Datapath
    loop: Loop
    log: Log
    lookups: Workers
    """For blocking calls that may run side by side."""
    joins: Workers
    """For joins and leaves, which must run in order."""


class Listener(Protocol):
    """Hears, on the loop, what becomes of the hops that it asked for."""

    def hop_ready(self, link: LinkAddress) -> None: ...

    def hop_failed(self, link: LinkAddress, reason: str) -> None: ...

    def connected(self) -> None:
        """A connection has come up."""

    def restart(self, cause: str) -> None:
        """The link cannot go on with its present queue pair."""
