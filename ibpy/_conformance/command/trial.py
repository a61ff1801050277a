"""One device's results, beside those of the profile that models it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from ibpy._conformance.command import facts, suite
from ibpy._conformance.command.facts import Facts
from ibpy._conformance.command.suite import Outcome
from ibpy._errors import Error
from ibpy.lab._internal import ADAPTERS
from ibpy.lab.host import survey, why_unusable
from ibpy.lab.soft import SoftFabric

_MELLANOX, _FIRST_MLX5_PART = 0x02C9, 0x1011


@dataclass(frozen=True)
class Results:
    name: str
    facts: Facts
    outcomes: dict[str, Outcome] = field(default_factory=dict)


@dataclass(frozen=True)
class Trial:
    device: Results
    profile: Results | None

    @property
    def failures(self) -> dict[str, str]:
        return {test: o.reason for test, o in self.device.outcomes.items() if o.word == "FAILS"}

    def differences(self) -> list[tuple[str, object, object]]:
        """What differs, with the device's value and the profile's.

        A skip is no difference: it shows the host, or a feature that is compared anyway.
        """
        if not self.profile:
            return []
        ours, theirs = _comparable(self.device), _comparable(self.profile)
        both = (key for key in ours if key in theirs)
        return [(key, ours[key], theirs[key]) for key in both if ours[key] != theirs[key]]


def choose(names: list[str]) -> list[str]:
    """The named devices, or else all that work."""
    for name in names:
        if reason := why_unusable(name):
            raise Error(f"cannot test {name}: {reason}")
    usable, reasons = (names, []) if names else survey()
    if not usable:
        raise Error(
            f"no usable RDMA device ({'; '.join(reasons)}); `ibpy doctor` says what to do, and "
            "--device soft0 tests the embedded device"
        )
    return list(dict.fromkeys(usable))


def try_devices(names: list[str], say: Callable[[str], None]) -> Iterator[Trial]:
    @cache  # a host often has several of one adapter
    def run_profile(name: str) -> dict[str, Outcome]:
        say(f"Testing its profile, {name}, on the embedded device")
        return suite.on_profile(name)

    for name in names:
        say(f"Testing {name}")
        device = Results(name, facts.of_device(name), suite.on_device(name))
        if profile := profile_for(device.facts):
            profile.outcomes.update(run_profile(profile.name))
        yield Trial(device, profile)


def profile_for(device: Facts) -> Results | None:
    """By what the device reports. Its name is no guide, since udev renames devices."""
    for name in ADAPTERS:
        with SoftFabric.create(like=name) as fabric, fabric.activated():
            model = facts.of_device("soft0")
        if _family(model) == _family(device):
            return Results(name, model)
    return None


def _family(device: Facts) -> tuple[object, ...]:
    vendor, part = device["vendor_id"], int(str(device["vendor_part_id"]))
    is_mlx4 = vendor == _MELLANOX and part < _FIRST_MLX5_PART
    return vendor, is_mlx4, device["transport"], device["link_layer"]


def _comparable(results: Results) -> Facts:
    stated = {key: value for key, value in results.facts.items() if key not in facts.IDENTITY}
    return stated | {test: o.word for test, o in results.outcomes.items() if o.word != "skipped"}
