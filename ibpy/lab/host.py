"""This machine's own devices, or rxe or siw links that last as long as the lab."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

import ibpy
from ibpy._errors import Error, InvalidArgument, system_errors
from ibpy._text import quoted
from ibpy.lab import _links
from ibpy.lab._errors import LabError
from ibpy.lab._fabric import LocalFabric, lab_environment, option


@dataclass(frozen=True, kw_only=True)
class Host(LocalFabric):
    """Uses the devices that work. With none, it makes rxe links, or failing that a siw link."""

    make: Literal["rxe", "siw"] | None = option(None, "Make links even if there are devices.")

    def __post_init__(self) -> None:
        if self.make not in (None, *_links.MODULES):
            raise InvalidArgument(f"make must be rxe or siw, not {quoted(self.make)}")

    @contextmanager
    def up(self) -> Iterator[dict[str, str]]:
        if not self.make:
            usable, reasons = survey()
            if usable:
                yield lab_environment("host", usable)
                return
            if reason := _links.why_no_links():
                raise LabError(f"no usable RDMA device ({'; '.join(reasons)}), and {reason}")
        with ExitStack() as stack:
            with system_errors("cannot make the lab's links"):
                devices = stack.enter_context(_links.links(self.make or _links.kinds()[0]))
            for name in devices:
                if reason := why_unusable(name):
                    raise LabError(f"made {name}, but cannot use it: {reason}")
            yield lab_environment("host", devices)


def survey() -> tuple[list[str], list[str]]:
    """The devices that libibverbs lists and that work, and why there are no others."""
    try:
        faults = {device.name: why_unusable(device.name) for device in ibpy.devices()}
    except Error as error:
        return [], [describe(error)]
    reasons = [f"{name}: {fault}" for name, fault in faults.items() if fault]
    usable = [name for name, fault in faults.items() if not fault]
    return usable, reasons if faults else ["libibverbs lists none"]


def why_unusable(name: str) -> str | None:
    from ibpy.verbs._internal import prove_usable

    try:
        with ibpy.open(name) as device:
            prove_usable(device)
    except Error as error:
        return describe(error)
    return None


def describe(error: Error) -> str:
    return getattr(error, "strerror", None) or str(error)


FABRIC = Host
