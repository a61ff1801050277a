"""What other packages of ibpy may use of `verbs`, beyond its public names."""

from typing import TYPE_CHECKING

from ibpy.verbs._addressing import site
from ibpy.verbs._addressing.path_cache import Key, PathCache
from ibpy.verbs._addressing.resolver import PathRequest
from ibpy.verbs._addressing.routing import with_site_sl
from ibpy.verbs._devices.inventory import describe, interface_of
from ibpy.verbs._devices.loader import HOW_TO_GET_A_DEVICE, SYSFS, is_embedded
from ibpy.verbs._devices.port import is_foreign
from ibpy.verbs._devices.selection import prove_usable
from ibpy.verbs._failures import MEMLOCK_FIX, describe_failure, make, qp_observers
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
from ibpy.verbs._memory.buffers import require_plain_data, tensor_of, view_of
from ibpy.verbs._memory.loan import Loan
from ibpy.verbs._path import GBPS_BY_CODE, MTU_BY_CODE, SLSource, mtu_code, rate_code
from ibpy.verbs._resource import Resource, expect
from ibpy.verbs._shim import ffi, lib

if TYPE_CHECKING:
    from ibpy.verbs._memory.buffers import Buffer

__all__ = [
    "DEFAULT_PKEY",
    "FULL_MEMBER",
    "GBPS_BY_CODE",
    "HOW_TO_GET_A_DEVICE",
    "LINK_LOCAL_PREFIX",
    "MEMLOCK_FIX",
    "MTU_BY_CODE",
    "SYSFS",
    "Buffer",
    "GidLike",
    "Key",
    "Library",
    "Loan",
    "PathCache",
    "PathRequest",
    "Resource",
    "SLSource",
    "describe",
    "describe_failure",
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
    "require_plain_data",
    "same_partition",
    "site",
    "tensor_of",
    "view_of",
    "with_site_sl",
]
