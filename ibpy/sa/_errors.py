"""What the subnet administrator can refuse, and why."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ibpy._errors import Error

BUSY, REDIRECT = 0x0001, 0x0002
INVALID_REQUEST, NO_RECORDS, INVALID_GID = 0x0200, 0x0300, 0x0500

_MEANINGS = {
    0x0004: "unsupported version",
    0x0008: "unsupported method",
    0x000C: "unsupported method for this attribute",
    0x001C: "invalid field value",
    0x0100: "no resources",
    INVALID_REQUEST: "invalid request",
    NO_RECORDS: "no records",
    0x0400: "too many records",
    INVALID_GID: "invalid GID",
    0x0600: "insufficient components",
    0x0700: "request denied",
    0x0800: "priority suggested",
}


class SAError(Error):
    """The SA refused a query or answered nonsense. `status` is the MAD status, or 0."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class NoPath(SAError):
    """The destination is unknown, or no path to it meets the query."""


class TruncatedTable(SAError):
    """A table came without RMPP and may have been cut. `records` holds the part that arrived."""

    def __init__(self, message: str, records: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.records = list(records)


def refusal(what: str, status: int) -> SAError:
    meaning = _MEANINGS.get(status, "unknown")
    return SAError(f"the SA refused {what}: {meaning} (status {status:#06x})", status)
