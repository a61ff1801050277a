"""What a host and a device say of themselves. Nothing here is a name or an address of theirs."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import ibpy
from ibpy import Error, Feature

Facts = dict[str, object]

IDENTITY = "fw_ver", "vendor_part_id", "driver", "board_id", "rate_gbps", "active_mtu"
"""These differ between cards of one family, and between sites. No profile claims them."""


def versions() -> Facts:
    """Call it once a device has been opened: rdma-core states its version only in file names."""
    system = "Linux"
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    libraries = set(re.findall(r"/(lib(?:ibverbs|rdmacm)\.so[.\d]*)", mapped))
    return {
        "ibpy": version("ibpy"),
        "Python": platform.python_version(),
        "System": system,
        "Kernel": f"{os.uname().release} {os.uname().machine}",
        "rdma-core": ", ".join(sorted(libraries)) or "not loaded",
    }


def of_device(name: str) -> Facts:
    with ibpy.open(name) as device:
        port, folder = device.port.query(), Path("/sys/class/infiniband", device.name)
        facts: Facts = {"transport": device.transport.name, "link_layer": port.link_layer.name}
        with suppress(OSError):
            facts["driver"] = (folder / "device/driver").readlink().name
        with suppress(OSError):
            facts["board_id"] = (folder / "board_id").read_text().strip()
        facts |= asdict(device.limits)
        for field in "rate_gbps", "active_mtu", "max_mtu", "max_message", "grh_required":
            facts[field] = getattr(port, field)
        for feature in Feature:
            try:
                facts[feature.name.lower()] = device.supports(feature)
            except Error as error:  # worth reporting, and no reason to stop
                facts[feature.name.lower()] = repr(error)
        return facts
