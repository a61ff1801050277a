"""Turns JSON from a file or a peer into dataclasses, refusing whatever does not fit their types.

Nothing that the benchmark stores or sends is negative, infinite or very long.
"""

import json
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, NoReturn, TypeVar, get_args, get_origin, get_type_hints

from ibpy._errors import InvalidArgument
from ibpy._text import quoted

MAX_NUMBER = 2**63
MAX_TEXT = 4096

T = TypeVar("T")
_hints = cache(get_type_hints)


def loads(text: str | bytes) -> object:
    """Strict JSON. Raises ValueError."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number in JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def parse(kind: type[T], value: object, where: str) -> T:
    """Raises InvalidArgument, naming the place within `where` that is wrong."""
    parsed: T = _parse(kind, value, where)
    return parsed


def _parse(kind: Any, value: object, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType and arguments[1] is NoneType:
        return None if value is None else _parse(arguments[0], value, where)
    if origin in (tuple, list) and isinstance(value, list):
        return origin(_parse(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _parse(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return _parse_fields(kind, value, where)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is str and isinstance(value, str) and len(value) <= MAX_TEXT:
        return value
    if kind in (int, float) and type(value) in (int, kind):
        assert isinstance(value, int | float)
        if 0 <= value < MAX_NUMBER:
            return kind(value)
    raise InvalidArgument(f"{where} cannot be {quoted(value, 40)}")


def _parse_fields(kind: Any, value: dict[str, object], where: str) -> Any:
    hints = _hints(kind)
    for name in value.keys() - hints.keys():
        raise InvalidArgument(f"{where} has an unknown field {quoted(name, 40)}")
    for field in fields(kind):
        if field.name not in value and field.default is field.default_factory is MISSING:
            raise InvalidArgument(f"{where} lacks {field.name}")
    return kind(**{name: _parse(hints[name], v, f"{where}.{name}") for name, v in value.items()})
