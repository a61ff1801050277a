"""The SA's requests and replies: a MAD header, an SA header, then records."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import TypeVar

from ibpy.mad._internal import BASE_VERSION, MAD_SIZE, SA_CLASS
from ibpy.sa._errors import SAError, TruncatedTable, refusal
from ibpy.sa._layout import Record, template

R = TypeVar("R", bound=Record)

CLASS_VERSION = 2
DATA = 56

_REQUEST = struct.Struct(f">BBBB12xH30xQ{MAD_SIZE - DATA}s")
_REPLY = struct.Struct(">4xH10xH26xH10x")
_SURELY_WHOLE = 224
"""A reply without RMPP that is longer may have been cut to fit. ibsim also spoils the rest."""


def request(method: int, record: type[Record], components: Mapping[str, object]) -> bytes:
    return _REQUEST.pack(
        BASE_VERSION, SA_CLASS, CLASS_VERSION, method, record.ATTRIBUTE,
        *template(record, components),
    )  # fmt: skip


def status_of(reply: bytes) -> int:
    return reply[4] << 8 | reply[5]


def check(reply: bytes, record: type[Record], what: str, *, at_least: int = 1) -> int:
    """Raises unless this is a successful reply about `record`. Returns the stride of its table."""
    if status := status_of(reply):
        raise refusal(what, status)
    if len(reply) < DATA + at_least * record.SIZE:
        raise SAError(f"the SA's answer to {what} is too short: {len(reply)} bytes")
    _, attribute, words = _REPLY.unpack_from(reply)
    if attribute != record.ATTRIBUTE:
        raise SAError(f"the SA's answer to {what} is about attribute {attribute:#x}")
    return int(words) * 8


def one(reply: bytes, record: type[R], what: str) -> R:
    check(reply, record, what)
    return record.unpack(reply[DATA:])


def table(reply: bytes, by_rmpp: bool, record: type[R], what: str) -> list[R]:
    stride = check(reply, record, what, at_least=0)
    if len(reply) == DATA or (not stride and not any(reply[DATA:_SURELY_WHOLE])):
        return []
    if stride < record.SIZE:
        raise SAError(f"the SA's answer to {what} has records of only {stride} bytes")
    end = len(reply) if by_rmpp else min(len(reply), _SURELY_WHOLE)
    starts = range(DATA, end - record.SIZE + 1, stride)
    records = [record.unpack(reply[start : start + record.SIZE]) for start in starts]
    if end < len(reply):
        raise TruncatedTable(
            f"the SA's answer to {what} fills its MAD and came without RMPP, so it may have been "
            f"cut after {len(records)} record{'s' * (len(records) != 1)}; narrow the query",
            records,
        )
    return records
