"""What an administrator has set for every program on the host. A caller's own value goes first."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path as File
from typing import TYPE_CHECKING

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int
from ibpy.verbs._enums import LinkLayer
from ibpy.verbs._identifiers import parse_pkey

if TYPE_CHECKING:
    from ibpy.verbs._devices.port import Port

VARIABLES = "IBPY_TRAFFIC_CLASS", "IBPY_SL", "IBPY_GID_INDEX", "IBPY_PKEY"
CONFIGFS = "/sys/kernel/config/rdma_cm"


def traffic_class() -> int | None:
    return _number("IBPY_TRAFFIC_CLASS", 255)


def sl() -> int | None:
    return _number("IBPY_SL", 15)


def gid_index() -> int | None:
    return _number("IBPY_GID_INDEX", 255)


def pkey(port: Port) -> int | None:
    """Only InfiniBand has partitions, so a host's Ethernet ports go without."""
    if not (text := os.environ.get("IBPY_PKEY", "").strip()):
        return None
    try:
        value = parse_pkey(text)
    except InvalidArgument as error:
        raise InvalidArgument(f"IBPY_PKEY: {error}") from None
    return value if port.query().link_layer is LinkLayer.INFINIBAND else None


def default_roce_tos(port: Port) -> int | None:
    """What `cma_roce_tos` has set, if it shows. rdma_cm's routes carry it in any case."""
    with suppress(OSError, ValueError):
        return int(
            File(CONFIGFS, port.device.name, f"ports/{port.number}/default_roce_tos").read_text()
        )
    return None


def _number(variable: str, largest: int) -> int | None:
    text = os.environ.get(variable, "").strip()
    return parse_int(variable, text, 0, largest) if text else None
