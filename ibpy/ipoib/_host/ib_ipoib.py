"""What Linux's own IPoIB driver is doing on this host. Everything here only reads."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ibpy.ipoib._wire.addresses import ALL_HOSTS, LinkAddress, group_address
from ibpy.verbs import Gid

_MODULE = Path("/sys/module/ib_ipoib")
_IPOIB_ADDRESS_DIGITS = 40
# The value to set, and the values that will do.
_ARP_SETTINGS = {"arp_ignore": (1, {1, 2, 8}), "arp_announce": (2, {2})}


def is_loaded() -> bool:
    return _MODULE.exists()


def interfaces(pkey: int, process: str = "thread-self") -> dict[str, set[Gid]]:
    """Those that are up in a partition and in a process's namespace, each with its groups."""
    groups: defaultdict[str, set[Gid]] = defaultdict(set)
    with suppress(OSError):  # /proc may hide other users' processes
        for line in Path("/proc", process, "net/dev_mcast").read_bytes().splitlines():
            _, name, *_, address = line.decode(errors="surrogateescape").split()
            if len(address) == _IPOIB_ADDRESS_DIGITS:
                groups[name].add(LinkAddress.unpack(bytes.fromhex(address)).gid)
    all_hosts = group_address(ALL_HOSTS, pkey).gid
    return {name: joined for name, joined in groups.items() if all_hosts in joined}


def may_be_in(mgid: Gid, pkey: int) -> bool:
    """With no interface in sight, there may be one in another namespace."""
    if not is_loaded():
        return False
    seen = [*interfaces(pkey).values(), *interfaces(pkey, "1").values()]
    return not seen or any(mgid in groups for groups in seen)


def missing_arp_settings(pkey: int) -> list[str]:
    """What would keep the interfaces in this thread's namespace to their own addresses."""
    return [
        f"net.ipv4.conf.{name.replace('.', '/')}.{setting}={value}"
        for name in interfaces(pkey)
        for setting, (value, enough) in _ARP_SETTINGS.items()
        if max(_read_setting(name, setting), _read_setting("all", setting)) not in enough
    ]


def _read_setting(interface: str, setting: str) -> int:
    with suppress(FileNotFoundError):  # it has just been deleted
        return int(Path("/proc/sys/net/ipv4/conf", interface, setting).read_text())
    return 0
