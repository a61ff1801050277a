"""What a check found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "problem"]


@dataclass(frozen=True)
class Finding:
    """A warning costs a feature; a problem stops RDMA on the machine or on one device."""

    check: str
    level: Level
    detail: str
    fix: str | None = None


def from_error(check: str, level: Level, error: Exception, other_fix: str) -> Finding:
    """ibpy's messages read "cause; fix"."""
    cause, _, fix = (getattr(error, "strerror", None) or str(error)).partition("; ")
    return Finding(check, level, cause, fix or other_fix)
