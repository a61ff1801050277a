"""The log of one interface."""

from __future__ import annotations

import logging
from typing import Any

from ibpy._text import printable
from ibpy.ipoib._errors import describe

_logger = logging.getLogger("ibpy.ipoib")  # once: Ctrl-C inside getLogger leaves its lock held


class Log(logging.LoggerAdapter):  # type: ignore[type-arg]
    """Puts the interface's name first, and keeps text from the wire harmless."""

    def __init__(self, name: str) -> None:
        super().__init__(_logger)
        self._interface = name

    def log(self, level: int, msg: object, *args: object, **options: Any) -> None:
        if self.isEnabledFor(level):
            text = str(msg) % tuple(describe(a) if isinstance(a, OSError) else a for a in args)
            self.logger.log(level, "%s: %s", self._interface, printable(text), **options)
