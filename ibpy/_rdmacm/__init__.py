"""The librdmacm binding: identifiers and their events, routes, and multicast joins."""

from ibpy._rdmacm.address import IpAddress, interface_of
from ibpy._rdmacm.identifier import (
    Event,
    EventType,
    Id,
    NoRoute,
    Option,
    Parameters,
    Unavailable,
    require,
)
from ibpy._rdmacm.multicast import Groups
from ibpy._rdmacm.route import is_infiniband, resolve, resolve_route, route_of, source_address

__all__ = [
    "Event",
    "EventType",
    "Groups",
    "Id",
    "IpAddress",
    "NoRoute",
    "Option",
    "Parameters",
    "Unavailable",
    "interface_of",
    "is_infiniband",
    "require",
    "resolve",
    "resolve_route",
    "route_of",
    "source_address",
]
