"""What a result must record about each node, to be understood later and elsewhere."""

import os
import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

from ibpy import lab
from ibpy.verbs import Device, Feature
from ibpy.verbs._internal import is_embedded


@dataclass(frozen=True, kw_only=True)
class Environment:
    fabric: str  #: the lab's name, or "host"
    emulated: bool
    host: str
    rank: int | None = None
    device: str
    device_kind: str  #: "hardware", "kernel software" (rxe, siw) or "soft" (ibpy's own)
    firmware: str | None
    link_layer: str
    rate_gbps: float
    mtu: int
    completion_vectors: int
    processor: str
    cpus: tuple[int, ...]  #: those that the node may run on
    governor: str | None
    load_average: float
    kernel: str
    python: str
    ibpy: str
    has_iperf3: bool
    no_link_because: str | None  #: why it cannot make a TUN device, if it was asked to
    has_ud: bool = True
    revision: int = 1  #: of the protocol, as agreed with the coordinator


def describe(device: Device, no_link_because: str | None, revision: int) -> Environment:
    from importlib.metadata import version

    inside, port, cpus = lab.current(), device.port.require_active(), os.sched_getaffinity(0)
    sysfs = Path("/sys/class/infiniband", device.name)
    if is_embedded(device.name) or not sysfs.exists():
        kind = "soft"
    else:
        kind = "kernel software" if (sysfs / "parent").exists() else "hardware"
    return Environment(
        fabric=inside.name if inside else "soft" if kind == "soft" else "host",
        emulated=bool(inside and inside.emulated),
        host=platform.node(),
        device=f"{device.name}:{device.port.number}",
        device_kind=kind,
        firmware=_read(sysfs / "fw_ver"),
        link_layer=port.link_layer.name.lower(),
        rate_gbps=port.rate_gbps,
        mtu=port.active_mtu,
        completion_vectors=device.comp_vectors,
        processor=_processor(),
        cpus=tuple(sorted(cpus)),
        governor=_read(Path(f"/sys/devices/system/cpu/cpu{min(cpus)}/cpufreq/scaling_governor")),
        load_average=round(os.getloadavg()[0], 2),
        kernel=platform.release(),
        python=platform.python_version(),
        ibpy=version("ibpy"),
        has_iperf3=bool(shutil.which("iperf3")),
        no_link_because=no_link_because,
        has_ud=device.supports(Feature.UD),
        revision=revision,
    )


def _read(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def _processor() -> str:
    for line in (_read(Path("/proc/cpuinfo")) or "").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
