"""Lets a pyverbs program use ibpy's choice of path, and talk to ibpy's queue pairs.

Each function takes an ibpy `Device` for the same port that the pyverbs objects use. pyverbs is
imported only by the two functions that make its objects. Choosing a path may wait for the SA or for
a route, as `qp.connect` does by default.
"""

from __future__ import annotations

import errno
import importlib
from types import ModuleType
from typing import Any

from ibpy._errors import NotSupported
from ibpy.verbs._addressing.routing import fill_address
from ibpy.verbs._devices.device import Device
from ibpy.verbs._endpoint import DEFAULT_QKEY, Endpoint
from ibpy.verbs._enums import QPType
from ibpy.verbs._identifiers import Gid
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE, Path
from ibpy.verbs._queues import qp_attributes, qp_connect
from ibpy.verbs._shim import ffi

__all__ = ["ah_attr", "endpoint_of", "path_of", "peer_of", "qp_attr"]


def endpoint_of(device: Device, qp: Any, *, psn: int = 0, qkey: int = DEFAULT_QKEY) -> Endpoint:
    """The endpoint of a `pyverbs.qp.QP`, to hand to its peer and to `qp_attr`."""
    port = device.port
    info = port.query()
    return Endpoint(
        gid=port.select_gid().gid,
        lid=info.lid,
        qp_num=qp.qp_num,
        psn=psn,
        mtu=info.active_mtu,
        pkey=port._pkey_at(0),
        qkey=qkey,
        qp_type=qp.qp_type,
        max_rd_atomic=qp_connect.reads_served(device),
    )


def qp_attr(device: Device, local: Endpoint, peer: Endpoint, *, path: Path | None = None) -> Any:
    """A `pyverbs.qp.QPAttr` with what `qp.connect(peer)` would choose, for `QP.to_rts`."""
    port = device.port
    path = qp_connect.choose_path(port, peer, path=path)
    to_rtr, to_rts = qp_connect.steps(port, local.psn, peer, path, qp_connect.Retries())
    changes = {
        **to_rtr,
        **to_rts,
        "port_num": port.number,
        "qkey": local.qkey,
        "qp_access_flags": qp_connect.remote_rights(device, local.qp_type),
    }
    native, _ = qp_attributes.encode(port, None, changes, None)
    attr = _module("qp").QPAttr()
    attr.ah_attr = _from_vector(native.ah_attr)
    for name in changes.keys() - {"path"}:
        setattr(attr, name, getattr(native, name))
    return attr


def ah_attr(device: Device, path: Path | Endpoint) -> Any:
    """A `pyverbs.addr.AHAttr` for a path, or for the path that ibpy chooses to an endpoint."""
    if isinstance(path, Endpoint):
        path = qp_connect.choose_path(device.port, path)
    vector = ffi.new("struct ibv_ah_attr *")
    fill_address(vector, device.port, path)
    return _from_vector(vector)


def path_of(device: Device, attr: Any) -> Path:
    """The path in a pyverbs `QPAttr` or `AHAttr`. The latter gets the port's MTU and P_Key."""
    port, vector = device.port, getattr(attr, "ah_attr", attr)
    info = port.query()
    return Path(
        dgid=Gid(vector.dgid if vector.is_global else bytes(16)),
        sgid=port.select_gid(index=vector.sgid_index if vector.is_global else None).gid,
        dlid=vector.dlid,
        slid=info.lid | vector.src_path_bits,
        sl=vector.sl,
        sl_source="override",
        mtu=MTU_BY_CODE.get(getattr(attr, "path_mtu", 0), info.active_mtu),
        pkey=port._pkey_at(getattr(attr, "pkey_index", 0)),
        rate_gbps=GBPS_BY_CODE.get(vector.static_rate),
        traffic_class=vector.traffic_class if vector.is_global else 0,
        flow_label=vector.flow_label if vector.is_global else 0,
        hop_limit=vector.hop_limit if vector.is_global else 0,
    )


def peer_of(device: Device, attr: Any, qp_type: QPType = QPType.RC) -> Endpoint:
    """The endpoint that a pyverbs `QPAttr` aims at."""
    path = path_of(device, attr)
    return Endpoint(
        gid=path.dgid,
        lid=path.dlid,
        qp_num=attr.dest_qp_num,
        psn=attr.rq_psn,
        mtu=path.mtu,
        pkey=path.pkey,
        qkey=attr.qkey,
        qp_type=qp_type,
        max_rd_atomic=attr.max_rd_atomic,
    )


def _from_vector(vector: Any) -> Any:
    addr, grh = _module("addr"), vector.grh
    route = addr.GlobalRoute(
        dgid=addr.GID(bytes(grh.dgid.raw).hex(":", 2)),
        flow_label=grh.flow_label,
        sgid_index=grh.sgid_index,
        hop_limit=grh.hop_limit,
        traffic_class=grh.traffic_class,
    )
    names = "dlid", "sl", "src_path_bits", "static_rate", "is_global", "port_num"
    return addr.AHAttr(gr=route, **{name: getattr(vector, name) for name in names})


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"pyverbs.{name}")
    except ImportError as error:
        raise NotSupported(
            errno.ENOPKG, f"cannot import pyverbs ({error}); install python3-pyverbs"
        ) from None
