"""What a port of the embedded device looks like, and its form in shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int, quoted
from ibpy.lab.soft._adapters import ADAPTERS, adapter_name
from ibpy.lab.soft._native import GID_TABLE, HOST_NAME, PKEY_TABLE, Profile, Settings, controls
from ibpy.verbs import Gid
from ibpy.verbs._internal import DEFAULT_PKEY, GidLike, parse_guid, parse_pkey

NO_GID = Gid(bytes(16))

_T = TypeVar("_T")
_MTUS = (256, 512, 1024, 2048, 4096)
_LAST_UNICAST_LID = 0xBFFF


@dataclass(frozen=True, kw_only=True)
class PortSpec:
    """The settings of one port. In the two tables, a zero is an empty entry."""

    guid: int | str
    host: str = ""
    """If set, only processes with this name in SIM_HOST see the port."""
    infiniband: bool = True
    """False makes it RoCE v2. A fabric is all of one kind."""
    lid: int = 0
    sm_lid: int = 0
    sm_sl: int = 0
    pkeys: Sequence[int | str] = (DEFAULT_PKEY,)
    gids: Sequence[GidLike] = ()
    """By default, the link-local GID of `guid`."""
    mtu: int = 4096
    active: bool = True
    lmc: int = 0
    """The port has the 2 ** lmc LIDs from `lid` on."""
    like: str | None = None
    """An adapter to behave as, such as "mlx5-ib". It also decides `infiniband`."""

    def __post_init__(self) -> None:
        if self.like is not None:
            object.__setattr__(self, "like", name := adapter_name(self.like))
            object.__setattr__(self, "infiniband", ADAPTERS[name].infiniband)


def numbered_port(index: int, like: str | None) -> PortSpec:
    """The port of soft0, soft1 and so on."""
    spec = replace(load(_defaults(index)), like=like)
    if spec.infiniband:
        return replace(spec, lid=index + 1, gids=())
    if spec.like and "unspecified_link" in ADAPTERS[spec.like].traits:
        return replace(spec, gids=())
    return spec


def encode_host(host: str) -> bytes:
    if len(name := host.encode()) >= HOST_NAME or b"\0" in name:
        raise InvalidArgument(f"a host's name must be under {HOST_NAME} bytes, not {quoted(host)}")
    return name


def store(spec: PortSpec, settings: Settings) -> None:
    """Checks `spec` and writes it over those of `settings` that it covers."""
    if spec.mtu not in _MTUS:
        raise InvalidArgument(f"mtu must be one of {_MTUS}, not {quoted(spec.mtu)}")
    guid = parse_guid(spec.guid)
    gids = _padded("GID", spec.gids or [Gid.from_guid(guid)], NO_GID, GID_TABLE)
    pkeys = _padded("P_Key", spec.pkeys, 0, PKEY_TABLE)
    for index, gid in enumerate(map(Gid, gids)):
        if gid.is_multicast:
            raise InvalidArgument(f"{gid} is a multicast address, which no port can have")
        settings.gids[index][:] = gid
    settings.pkeys[:] = [0 if pkey in (0, 0x8000) else parse_pkey(pkey) for pkey in pkeys]
    settings.guid = guid
    settings.host = encode_host(spec.host)
    settings.infiniband = spec.infiniband
    settings.lid = parse_int("lid", spec.lid, 0, _LAST_UNICAST_LID)
    settings.sm_lid = parse_int("sm_lid", spec.sm_lid, 0, _LAST_UNICAST_LID)
    settings.sm_sl = parse_int("sm_sl", spec.sm_sl, 0, 15)
    settings.lmc = parse_int("lmc", spec.lmc, 0, 7)
    if settings.lid % 2**settings.lmc:
        raise InvalidArgument(f"with lmc={spec.lmc}, lid must be a multiple of {2**settings.lmc}")
    settings.profile = _profile(spec.like)
    settings.mtu = spec.mtu
    settings.active = spec.active


def load(settings: Settings) -> PortSpec:
    return PortSpec(
        guid=settings.guid,
        host=settings.host.decode(),
        infiniband=settings.infiniband,
        lid=settings.lid,
        sm_lid=settings.sm_lid,
        sm_sl=settings.sm_sl,
        pkeys=_trimmed(list(settings.pkeys), 0),
        gids=_trimmed([Gid(bytes(gid)) for gid in settings.gids], NO_GID),
        mtu=settings.mtu,
        active=settings.active,
        lmc=settings.lmc,
        like=settings.profile.name.decode() or None,
    )


def _defaults(index: int) -> Settings:
    controls().port_defaults(index, settings := Settings())
    return settings


def _profile(like: str | None) -> Profile:
    profile: Profile = _defaults(0).profile
    if like:
        bits = controls().trait_names().decode().split()
        profile.name = like.encode()
        profile.traits = sum(1 << bits.index(trait) for trait in ADAPTERS[like].traits)
        for name, value in ADAPTERS[like].limits.items():
            setattr(profile, name, value)
    return profile


def _padded(kind: str, entries: Sequence[_T], empty: _T, length: int) -> list[_T]:
    if isinstance(entries, str | bytes):
        raise InvalidArgument(f"the {kind} table must be a list, not {quoted(entries)}")
    if len(entries) > length:
        raise InvalidArgument(f"a {kind} table holds {length} entries, not {len(entries)}")
    return [*entries, *[empty] * (length - len(entries))]


def _trimmed(entries: list[_T], empty: _T) -> tuple[_T, ...]:
    while len(entries) > 1 and entries[-1] == empty:
        entries.pop()
    return tuple(entries)
