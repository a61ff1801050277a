"""What other packages of ibpy may use of `verbs`, beyond its public names."""

from ibpy.verbs._addressing import site
from ibpy.verbs._addressing.path_cache import Key, PathCache
from ibpy.verbs._addressing.resolver import PathRequest
from ibpy.verbs._addressing.routing import with_site_sl
from ibpy.verbs._devices.inventory import describe, interface_of
from ibpy.verbs._devices.loader import HOW_TO_GET_A_DEVICE, SYSFS, is_embedded
from ibpy.verbs._devices.port import is_foreign
from ibpy.verbs._devices.selection import prove_usable
from ibpy.verbs._failures import MEMLOCK_FIX, make, qp_observers
from ibpy.verbs._identifiers import (
    DEFAULT_PKEY,
    FULL_MEMBER,
    LINK_LOCAL_PREFIX,
    GidLike,
    format_guid,
    parse_guid,
    parse_pkey,
    same_partition,
)
from ibpy.verbs._library import Library
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE, SLSource, mtu_code, rate_code
from ibpy.verbs._resource import Resource, expect
from ibpy.verbs._shim import ffi, lib

__all__ = [
    "DEFAULT_PKEY",
    "FULL_MEMBER",
    "GBPS_BY_CODE",
    "HOW_TO_GET_A_DEVICE",
    "LINK_LOCAL_PREFIX",
    "MEMLOCK_FIX",
    "MTU_BY_CODE",
    "SYSFS",
    "GidLike",
    "Key",
    "Library",
    "PathCache",
    "PathRequest",
    "Resource",
    "SLSource",
    "describe",
    "expect",
    "ffi",
    "format_guid",
    "interface_of",
    "is_embedded",
    "is_foreign",
    "lib",
    "make",
    "mtu_code",
    "parse_guid",
    "parse_pkey",
    "prove_usable",
    "qp_observers",
    "rate_code",
    "same_partition",
    "site",
    "with_site_sl",
]
