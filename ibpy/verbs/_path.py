"""The route between two ports, and the wire codes for its MTU and rate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from ibpy._errors import InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.verbs._identifiers import DEFAULT_PKEY, Gid, parse_pkey

SLSource = Literal["sa", "route", "override", "default"]

MTU_BY_CODE = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096}
GBPS_BY_CODE: dict[int, float] = {
    2: 2.5, 3: 10, 4: 30, 5: 5, 6: 20, 7: 40, 8: 60, 9: 80, 10: 120, 11: 14, 12: 56, 13: 112,
    14: 168, 15: 25, 16: 100, 17: 200, 18: 300, 19: 28, 20: 50, 21: 400, 22: 600, 23: 800, 24: 1200,
}  # fmt: skip
_CODE_BY_MTU = {mtu: code for code, mtu in MTU_BY_CODE.items()}
_CODE_BY_GBPS = {gbps: code for code, gbps in GBPS_BY_CODE.items()}
_FIELD_BITS = {
    "dlid": 16, "slid": 16, "sl": 4, "traffic_class": 8, "flow_label": 20, "hop_limit": 8,
    "packet_lifetime": 6,
}  # fmt: skip


def mtu_code(mtu: int) -> int:
    if mtu not in _CODE_BY_MTU:
        raise InvalidArgument(f"mtu must be 256, 512, 1024, 2048 or 4096 bytes, not {quoted(mtu)}")
    return _CODE_BY_MTU[mtu]


def rate_code(gbps: float | None) -> int:
    """None gives 0, which an address handle reads as the port's full speed."""
    if gbps is None:
        return 0
    if gbps not in _CODE_BY_GBPS:
        rates = ", ".join(map(str, sorted(_CODE_BY_GBPS)))
        raise InvalidArgument(f"rate_gbps must be one of {rates}, not {quoted(gbps)}")
    return _CODE_BY_GBPS[gbps]


@dataclass(frozen=True, slots=True, kw_only=True)
class Path:
    """How packets travel from one port to another. Change one with `dataclasses.replace`."""

    dgid: Gid
    sgid: Gid | None = None
    """None leaves the choice to the port."""
    dlid: int = 0
    slid: int = 0
    sl: int = 0
    sl_source: SLSource = "default"
    """Who chose `sl`: the subnet administrator, rdma_cm's route, the caller, or nobody."""
    mtu: int = 1024
    """In bytes."""
    pkey: int = DEFAULT_PKEY
    rate_gbps: float | None = None
    """None is the port's full speed."""
    packet_lifetime: int = 16
    """A packet lives for at most 4.096 µs * 2 ** packet_lifetime."""
    traffic_class: int = 0
    flow_label: int = 0
    hop_limit: int = 0
    """0 stays inside an InfiniBand subnet. On RoCE it means the usual TTL."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dgid", Gid(self.dgid))
        object.__setattr__(self, "sgid", None if self.sgid is None else Gid(self.sgid))
        object.__setattr__(self, "pkey", parse_pkey(self.pkey))
        for name, bits in _FIELD_BITS.items():
            in_range(name, getattr(self, name), 0, (1 << bits) - 1)
        mtu_code(self.mtu)
        rate_code(self.rate_gbps)
        if self.sl_source not in _SL_SOURCES:
            raise InvalidArgument(
                f"sl_source must be one of {', '.join(_SL_SOURCES)}, not {quoted(self.sl_source)}"
            )


_SL_SOURCES = get_args(SLSource)
