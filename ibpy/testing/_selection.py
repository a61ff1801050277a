"""Which devices a test run uses."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ibpy.verbs import Device

EMBEDDED = "soft0"
_MADE_BY_A_LAB = re.compile(r"(rxe|siw|soft)\d+")


@dataclass(frozen=True)
class Selection:
    devices: list[str]
    remarks: list[str] = field(default_factory=list)
    """Why other devices were passed over, and how to get a real one."""
    profiles: list[str] = field(default_factory=list)
    """Those of `devices` that name an adapter profile, and stand for the embedded device."""

    def name_of(self, device: str) -> str:
        return EMBEDDED if device in self.profiles else device

    @property
    def has_real_device(self) -> bool:
        return not all(is_embedded(self.name_of(device)) for device in self.devices)

    def describe(self) -> list[str]:
        kinds = {name: " (embedded)" for name in self.devices if is_embedded(name)}
        kinds |= dict.fromkeys(self.profiles, " (a model)")
        names = (name + kinds.get(name, "") for name in self.devices)
        return [f"rdma: tests run on {', '.join(names)}", *(f"rdma: {r}" for r in self.remarks)]


_SELECTION = pytest.StashKey[Selection]()


def is_embedded(name: str) -> bool:
    from ibpy.verbs._internal import is_embedded

    return is_embedded(name.partition(":")[0])


def selection(config: pytest.Config) -> Selection:
    if _SELECTION not in config.stash:
        named, profiles = config.getoption("rdma_device"), _profiles(config.getoption("rdma_like"))
        chosen = _select(named) if named or not profiles else Selection([])
        config.stash[_SELECTION] = Selection(chosen.devices + profiles, chosen.remarks, profiles)
    return config.stash[_SELECTION]


def peer_of(name: str) -> str | None:
    """The device at the other end of this one's wire, where a lab or this plugin laid it."""
    from ibpy.lab import current

    lab = current()
    if lab and name in lab.devices:
        alike = [other for other in lab.devices if _kind(other) == _kind(name) and other != name]
        return alike[0] if alike else None
    return {"soft0": "soft1", "soft1": "soft0"}.get(name)


def far_end_of(device: Device) -> str:
    """Where a second node goes. On iWARP only the routing table chooses a client's device."""
    from ibpy.verbs import Transport

    return (
        device.name if device.transport is Transport.IWARP else peer_of(device.name) or device.name
    )


def _own_spelling(name: str) -> str:
    from ibpy import verbs

    with verbs.open(name) as device:
        return device.name + "".join(name.partition(":")[1:])


def _kind(name: str) -> str:
    match = _MADE_BY_A_LAB.fullmatch(name)
    return match[1] if match else name


def _words(options: list[str]) -> list[str]:
    return [word for option in options for word in option.replace(",", " ").split()]


def _profiles(options: list[str]) -> list[str]:
    from ibpy import InvalidArgument
    from ibpy.lab._internal import ADAPTERS, adapter_name

    try:
        groups = [ADAPTERS if w.lower() == "all" else [adapter_name(w)] for w in _words(options)]
    except InvalidArgument as error:
        raise pytest.UsageError(f"--rdma-like: {error} or all") from None
    return list(dict.fromkeys(name for group in groups for name in group))


def _select(options: list[str]) -> Selection:
    from ibpy.lab import current
    from ibpy.lab._internal import why_no_links
    from ibpy.lab.host import survey, why_unusable

    lab = current()
    named = _words(options)
    default = os.environ.get("IBPY_DEVICE", "").strip()
    if not named and default and not (lab and default in lab.devices[:1]):
        named = [default]
    if named:
        for name in named:
            if reason := why_unusable(name):
                raise pytest.UsageError(f"cannot run RDMA tests on {name}: {reason}")
        return Selection(list(dict.fromkeys(map(_own_spelling, named))))
    if lab:  # the second device of a kind would only repeat the first
        firsts = {_kind(name): name for name in reversed(lab.devices)}
        return Selection([name for name in lab.devices if name in firsts.values()])
    usable, reasons = survey()
    if usable:
        return Selection(usable, [f"passed over {reason}" for reason in reasons])
    fix = why_no_links() or "`ibpy lab run --on host -- pytest` makes rxe or siw links"
    return Selection([EMBEDDED], [f"no real device: {'; '.join(reasons)}", fix])
