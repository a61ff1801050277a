"""What `@pytest.mark.rdma(...)` can ask of a device."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pytest

from ibpy.testing._selection import is_embedded

if TYPE_CHECKING:
    from ibpy.verbs import Device


def skip_unless(device: Device, needs: Iterable[object], *, for_children: bool = False) -> None:
    """Children always have rdma_cm on the embedded device; this process has it only in a lab."""
    from ibpy.verbs import Feature

    for need in needs:
        name = str(getattr(need, "name", need)).lower().replace("-", "_")
        if name == "rdma_cm" and for_children and is_embedded(device.name):
            continue
        if name in _SERVICES and not (name == "rc" and for_children):
            reason = _SERVICES[name](device)
        elif feature := Feature.__members__.get(name.upper()):
            reason = None if device.supports(feature) else "it lacks the feature"
        else:
            known = ", ".join(dict.fromkeys([*map(str.lower, Feature.__members__), *_SERVICES]))
            pytest.fail(f"pytest.mark.rdma: {need!r} is not one of {known}", pytrace=False)
        if reason:
            pytest.skip(f"{device.name} does not meet the need {name!r}: {reason}")


def _why_no_rdma_cm(device: Device) -> str | None:
    from ibpy import _rdmacm

    try:
        _rdmacm.require(device.name)
    except _rdmacm.Unavailable as error:
        hint = "; run pytest under `ibpy lab run --on soft`" if is_embedded(device.name) else ""
        return f"{error.strerror}{hint}"
    return None


def _why_no_sa(device: Device) -> str | None:
    from ibpy.verbs import LinkLayer

    port = device.port.query()
    if port.link_layer is not LinkLayer.INFINIBAND:
        return "the port is Ethernet; `ibpy lab run --on ibsim` simulates InfiniBand"
    return None if port.sm_lid else "the port knows of no subnet manager"


def _why_no_tun(_: Device) -> str | None:
    from ibpy.ipoib import LinkError, Namespace

    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "/dev/net/tun is missing or closed to this user"
    try:
        Namespace().close()
    except LinkError as error:
        return str(error)
    return None


def _why_no_ip_link(device: Device) -> str | None:
    from ibpy.verbs import Feature, LinkLayer

    if device.port.query().link_layer is LinkLayer.INFINIBAND and (reason := _why_no_sa(device)):
        return reason
    if not device.supports(Feature.MULTICAST) and (reason := _why_no_rc(device)):
        return f"it has no multicast, and no RC: {reason}"
    return _why_no_tun(device)


def _why_no_rc(device: Device) -> str | None:
    from ibpy.verbs import Feature

    if not device.supports(Feature.RC):
        return "it lacks the feature"
    return None if device.supports(Feature.DIRECT_CONNECT) else _why_no_rdma_cm(device)


def _why_not_real(device: Device) -> str | None:
    return "it is the embedded device" if is_embedded(device.name) else None


_SERVICES: dict[str, Callable[[Device], str | None]] = {
    "rdma_cm": _why_no_rdma_cm,
    "rc": _why_no_rc,
    "ip_link": _why_no_ip_link,
    "sa": _why_no_sa,
    "tun": _why_no_tun,
    "real": _why_not_real,
}
