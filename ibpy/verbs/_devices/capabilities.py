"""What a device can do: read from its attributes where they say, and tried where they do not."""

from __future__ import annotations

import errno
import os
from dataclasses import dataclass, fields
from types import SimpleNamespace
from typing import TYPE_CHECKING

from ibpy._errors import NotSupported, VerbsError
from ibpy.verbs._enums import Feature, QPType, Transport
from ibpy.verbs._failures import call, make
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._devices.device import Device

_WINDOW_FLAGS = {1: 1 << 17, 2: 1 << 23 | 1 << 24}  # IBV_DEVICE_MEM_WINDOW, and its TYPE_2A | 2B
_UD_IP_CSUM = 1 << 18
_ODP, _IMPLICIT_ODP = 1, 2
_MELLANOX, _MICROSOFT, _SIW = 0x02C9, 0x1414, 0x626D74
_MLX4_PARTS = range(0x1002, 0x1011)  # ConnectX-3
_MLX5_PARTS = range(0x1011, 0x1100), range(0xA2D0, 0xA300)  # ConnectX, BlueField


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """A device's limits and identity, named as in `struct ibv_device_attr`."""

    fw_ver: str
    vendor_id: int
    vendor_part_id: int
    max_mr_size: int
    max_mr: int
    max_mw: int
    max_pd: int
    max_ah: int
    max_qp: int
    max_qp_wr: int
    max_sge: int
    max_sge_rd: int
    max_qp_rd_atom: int
    max_qp_init_rd_atom: int
    max_cq: int
    max_cqe: int
    max_srq: int
    max_srq_wr: int
    max_srq_sge: int
    max_mcast_grp: int
    hca_core_clock: int
    """The rate of completion timestamps in kHz, or 0."""


class Capabilities:
    def __init__(self, device: Device) -> None:
        basic, extended = (
            ffi.new("struct ibv_device_attr *"),
            ffi.new("struct ibv_device_attr_ex *"),
        )
        call(device._library, "ibv_query_device", device, device._native, basic)
        lib.shim_query_device_ex(device._native, extended)  # all zero where there is none
        self.limits = Limits(
            fw_ver=os.fsdecode(ffi.string(basic.fw_ver)),
            hca_core_clock=extended.hca_core_clock,
            **{f.name: getattr(basic, f.name) for f in fields(Limits)[1:-1]},
        )
        self.port_count: int = basic.phys_port_cnt
        self.window_types = {
            t for t, flag in _WINDOW_FLAGS.items() if basic.device_cap_flags & flag
        }
        infiniband_transport = device.transport != Transport.IWARP

        # No attribute tells of these, and trying them is not safe.
        self.is_mlx5 = basic.vendor_id == _MELLANOX and any(
            basic.vendor_part_id in parts for parts in _MLX5_PARTS
        )
        self.reads_by_remote_write: bool = not infiniband_transport and basic.vendor_id != _SIW
        self.signals_every_send = device.transport == Transport.UNSPECIFIED  # EFA
        self.ignores_inline: bool = basic.vendor_id == _MICROSOFT
        # mlx5 sets the flag too, but on an ordinary UD QP it ignores the request.
        self.checksums_ipoib: bool = (
            bool(basic.device_cap_flags & _UD_IP_CSUM)
            and basic.vendor_id == _MELLANOX
            and basic.vendor_part_id in _MLX4_PARTS
        )

        self.announces_last_wqe = True  # until it has failed to
        self._known: dict[Feature, bool] = {
            Feature.DIRECT_CONNECT: infiniband_transport,
            Feature.IMMEDIATE: infiniband_transport,
            Feature.ATOMICS: bool(basic.atomic_cap),
            Feature.SRQ: basic.max_srq > 0,
            Feature.CQ_MODERATION: extended.cq_mod_caps.max_cq_count > 0,
            Feature.TIMESTAMPS: bool(extended.completion_timestamp_mask),
            Feature.ON_DEMAND_PAGING: bool(extended.odp_caps.general_caps & _ODP),
            Feature.IMPLICIT_ODP: bool(extended.odp_caps.general_caps & _IMPLICIT_ODP),
        }
        if not basic.max_mcast_grp:  # irdma claims groups even on iWARP, which has no UD
            self._known[Feature.MULTICAST] = False

    @property
    def copies_short_receives(self) -> bool:
        """Whether a queue that is made now will have them copied by the CPU."""
        return self.is_mlx5 and os.environ.get("MLX5_SCATTER_TO_CQE") != "0"

    def has(self, device: Device, feature: Feature) -> bool:
        if feature not in self._known:
            try:
                _try_feature(device, feature)
                self._known[feature] = True
            except NotSupported:
                self._known[feature] = False
        return self._known[feature]


def _try_feature(device: Device, feature: Feature) -> None:
    with device.alloc_pd() as pd, device.create_cq(2) as cq:
        if feature == Feature.MULTICAST:
            device.require(Feature.UD)
        elif feature == Feature.MEMORY_WINDOWS:
            pd.alloc_window()
        elif feature == Feature.CQ_RESIZE:
            cq.resize(4)
        elif feature == Feature.CQ_EVENTS:
            cq.arm()
        elif feature == Feature.DMABUF:
            try:  # only a driver that has the verb gets as far as the descriptor
                arguments = pd._native, 0, 4096, 0, -1, 0
                make(SimpleNamespace(), device._library, "ibv_reg_dmabuf_mr", device, *arguments)
            except VerbsError as error:
                if error.errno not in (errno.EBADF, errno.EINVAL):
                    raise
        else:
            pd.create_qp(QPType[feature.name], send_cq=cq, recv_cq=cq, max_send_wr=1, max_recv_wr=1)
