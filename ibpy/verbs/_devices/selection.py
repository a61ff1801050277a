"""Which device `ibpy.open` opens."""

from __future__ import annotations

import errno
import logging
import os

from ibpy._errors import NoDevice, VerbsError
from ibpy._text import parse_int, quoted
from ibpy.verbs._devices.device import Device
from ibpy.verbs._devices.loader import HOW_TO_GET_A_DEVICE, DeviceInfo, devices, is_embedded
from ibpy.verbs._enums import QPType

_log = logging.getLogger("ibpy")


def open(name: str | DeviceInfo | None = None, *, gid_index: int | None = None) -> Device:
    """Opens a device, as "rxe0" or with a port as "mlx5_0:2".

    Without a name it takes $IBPY_DEVICE, and failing that the first real device that works. The
    embedded devices, "soft0" and "soft1", are always there but must be named. `gid_index`
    overrides the choice of GID for everything made from the device.

    Raises:
        NoDevice: there is no such device, or no usable one.
        NotSupported: libibverbs is not installed.
    """
    if isinstance(name, DeviceInfo):
        name = name.name
    if name is None:
        name = os.environ.get("IBPY_DEVICE", "").strip() or None
    if name is None:
        return _first_usable(gid_index)
    if not isinstance(name, str):
        raise TypeError(f'name must be a string such as "rxe0", not {quoted(name)}')
    device, colon, port = name.strip().partition(":")
    return Device(device, parse_int("a port number", port, 1, 255) if colon else None, gid_index)


def prove_usable(device: Device) -> None:
    """Raises the reason why no traffic could start on the device now."""
    device.port.require_active()
    with device.alloc_pd() as pd, device.create_cq(2) as cq:
        pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq, max_send_wr=1, max_recv_wr=1)


def _first_usable(gid_index: int | None) -> Device:
    reasons: list[str] = []
    for info in devices():
        if is_embedded(info.name):
            continue
        device = None
        try:
            device = Device(info.name, None, gid_index)
            prove_usable(device)
        except VerbsError as error:
            reasons.append(f"{info.name}: {error.strerror}")
            if device:
                device.close()
            continue
        for reason in reasons:
            _log.warning("using %s, and passing over %s", device, reason)
        return device
    found = (
        f"no RDMA device is usable ({'; '.join(reasons)})" if reasons else "no RDMA device found"
    )
    raise NoDevice(errno.ENODEV, f"{found}; {HOW_TO_GET_A_DEVICE}")
