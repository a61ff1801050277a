"""The librdmacm binding: identifiers and their events, routes, and multicast joins."""

from ibpy._rdmacm.address import IpAddress, interface_addresses, interface_of
from ibpy._rdmacm.identifier import (
    Event,
    EventType,
    Id,
    NoRoute,
    Option,
    Parameters,
    PortSpace,
    Unavailable,
    close_removed_devices,
    is_available,
    require,
)
from ibpy._rdmacm.multicast import Groups
from ibpy._rdmacm.route import (
    is_infiniband,
    on_ethernet,
    resolve,
    resolve_route,
    route_of,
    source_address,
)

__all__ = [
    "Event",
    "EventType",
    "Groups",
    "Id",
    "IpAddress",
    "NoRoute",
    "Option",
    "Parameters",
    "PortSpace",
    "Unavailable",
    "close_removed_devices",
    "interface_addresses",
    "interface_of",
    "is_available",
    "is_infiniband",
    "on_ethernet",
    "require",
    "resolve",
    "resolve_route",
    "route_of",
    "source_address",
]
