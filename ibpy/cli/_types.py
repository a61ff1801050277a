"""The parsers of `ibpy._values`, as types for click's options."""

from collections.abc import Callable
from typing import Any

import click

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int
from ibpy._values import parse_duration, parse_share, parse_size


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer click
    def __init__(self, name: str, parse: Callable[[Any, str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value, max(param.opts, key=len) if param else self.name)
        except InvalidArgument as error:
            raise click.UsageError(str(error), ctx) from None


DURATION = _Parsed("duration", parse_duration)
"""Gives seconds."""
SHARE = _Parsed("share", parse_share)
"""Gives 0 to 1."""
SIZE = _Parsed("bytes", parse_size)
INTEGER = _Parsed("n", lambda value, name: parse_int(name, value, -(2**63), 2**64 - 1))
"""Takes hex too. Whatever gets the number checks its range."""
