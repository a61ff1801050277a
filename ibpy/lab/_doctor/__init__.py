"""The checks of `ibpy doctor`. Each finding that is not "ok" comes with a fix."""

from __future__ import annotations

import os
from collections.abc import Iterator

import ibpy
from ibpy.lab._doctor import device, host, site
from ibpy.lab._doctor.finding import Finding, from_error
from ibpy.verbs import Error
from ibpy.verbs._internal import HOW_TO_GET_A_DEVICE


def examine(names: list[str]) -> Iterator[Finding]:
    """Checks the machine, and the named devices or else all of them."""
    try:
        listed = [info.name for info in ibpy.devices()]
        yield Finding("libibverbs", "ok", "loaded")
    except Error as error:
        listed = []
        yield from_error("libibverbs", "problem", error, "install rdma-core")
    yield from host.examine(listed)
    yield from site.defaults()
    chosen = os.environ.get("IBPY_DEVICE", "").strip()
    if not names:
        names = listed + [chosen] * bool(chosen and chosen.partition(":")[0] not in listed)
    if not names:
        yield Finding("devices", "problem", "no RDMA device found", HOW_TO_GET_A_DEVICE)
    for name in names or ["soft0"]:
        yield from device.examine(name)
    yield from site.mtus(names)
