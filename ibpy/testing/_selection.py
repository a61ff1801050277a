"""Which devices a test run uses."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field

import pytest

EMBEDDED = "soft0"
_MADE_BY_A_LAB = re.compile(r"(rxe|siw|soft)\d+")


@dataclass(frozen=True)
class Selection:
    devices: list[str]
    remarks: list[str] = field(default_factory=list)
    """Why other devices were passed over, and how to get a real one."""

    @property
    def has_real_device(self) -> bool:
        return not all(map(is_embedded, self.devices))

    def describe(self) -> list[str]:
        names = (f"{name} (embedded)" if is_embedded(name) else name for name in self.devices)
        return [f"rdma: tests run on {', '.join(names)}", *(f"rdma: {r}" for r in self.remarks)]


_SELECTION = pytest.StashKey[Selection]()


def is_embedded(name: str) -> bool:
    from ibpy.verbs._internal import is_embedded

    return is_embedded(name.partition(":")[0])


def selection(config: pytest.Config) -> Selection:
    if _SELECTION not in config.stash:
        config.stash[_SELECTION] = _select(config.getoption("rdma_device"))
    return config.stash[_SELECTION]


def peer_of(name: str) -> str | None:
    """The device at the other end of this one's wire, where a lab or this plugin laid it."""
    from ibpy.lab import current

    lab = current()
    if lab and name in lab.devices:
        alike = [other for other in lab.devices if _kind(other) == _kind(name) and other != name]
        return alike[0] if alike else None
    return {"soft0": "soft1", "soft1": "soft0"}.get(name)


def _kind(name: str) -> str:
    match = _MADE_BY_A_LAB.fullmatch(name)
    return match[1] if match else name


def _select(options: list[str]) -> Selection:
    from ibpy.lab import current
    from ibpy.lab._internal import why_no_links
    from ibpy.lab.host import survey, why_unusable

    lab = current()
    named = [name for option in options for name in option.replace(",", " ").split()]
    default = os.environ.get("IBPY_DEVICE", "").strip()
    if not named and default and not (lab and default in lab.devices[:1]):
        named = [default]
    if named:
        for name in named:
            if reason := why_unusable(name):
                raise pytest.UsageError(f"cannot run RDMA tests on {name}: {reason}")
        return Selection(list(dict.fromkeys(named)))
    if lab:  # the second device of a kind would only repeat the first
        firsts = {_kind(name): name for name in reversed(lab.devices)}
        return Selection([name for name in lab.devices if name in firsts.values()])
    usable, reasons = survey()
    if usable:
        return Selection(usable, [f"passed over {reason}" for reason in reasons])
    fix = why_no_links() or "`ibpy lab run --on host -- pytest` makes rxe or siw links"
    return Selection([EMBEDDED], [f"no real device: {'; '.join(reasons)}", fix])
