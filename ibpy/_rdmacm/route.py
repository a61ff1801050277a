"""Asks rdma_cm for the path to another port, as it would before connecting."""

from __future__ import annotations

import dataclasses
import errno
import os
from typing import TYPE_CHECKING

from ibpy._errors import VerbsError
from ibpy._rdmacm.address import GidAddress, IpAddress
from ibpy._rdmacm.identifier import EventType, Id, NoRoute, Option, PortSpace, require
from ibpy._rdmacm.ucma import RoceRoute, RouteQuery
from ibpy.verbs import Gid, LinkLayer, Path, Transport
from ibpy.verbs._internal import PathRequest

if TYPE_CHECKING:
    from ibpy.verbs import Port

# The kernel misses an ARP reply that comes at once, and looks again only when the try is over.
_ADDRESS_TRIES = (0.02, 0.1, 0.4, 1.0)
_ROUTE_TIMEOUT = 2.0


async def resolve_route(request: PathRequest, deadline: float) -> Path:
    """The path with the SL that the kernel would use.

    On Ethernet the kernel derives the SL from the traffic class, the IP type of service.
    On InfiniBand it asks the SA, which also weighs the service ID and the P_Key.

    Raises:
        Unavailable: rdma_cm is missing, or does not know the device.
        NoRoute: the destination cannot be reached from this port.
        Timeout: no answer came in time.
    """
    port, dgid = request.port, request.dgid
    require(port.device.name)
    if not request.on_infiniband and port.device.transport is not Transport.IWARP:
        return await _resolve_roce_route(request, deadline)
    local: IpAddress | GidAddress | None
    remote: IpAddress | GidAddress
    if request.on_infiniband:
        space = PortSpace.IB
        local = GidAddress(request.sgid, request.pkey)
        remote = GidAddress(dgid, request.pkey, request.service_id or 0)
    else:
        space = PortSpace.TCP
        local = source_address(port, dgid, request.sgid)
        remote = IpAddress(dgid.ip)

    with Id(space) as cm_id:
        if request.traffic_class is not None:
            cm_id.set_option(Option.TYPE_OF_SERVICE, request.traffic_class)
        if local:
            cm_id.bind(local)
        await resolve(cm_id, remote, deadline)
        if cm_id.port != (port.device.name, port.number):
            raise _not_on(port, remote)
        return route_of(cm_id, port, request.traffic_class)


async def _resolve_roce_route(request: PathRequest, deadline: float) -> Path:
    port = request.port
    source = port.select_gid(address=request.sgid, peer=request.dgid)
    remote = IpAddress(request.dgid.ip, ifindex=source.ifindex)
    with RouteQuery(IpAddress(source.gid.ip, ifindex=source.ifindex)) as query:
        if request.traffic_class is not None:  # or else the kernel applies default_roce_tos
            query.set_type_of_service(request.traffic_class)
        await resolve(query, remote, deadline)
        route = query.route()
    if (route.node_guid, route.port_number) != (port.device.guid, port.number):
        raise _not_on(port, remote)
    return on_ethernet(request, route)


def on_ethernet(request: PathRequest, route: Path | RoceRoute) -> Path:
    """A route as any queue pair may use it.

    Both ends must agree on the MTU, so that comes from the ports. The flow label is one
    identifier's own, and 0 lets each QP have another. Older kernels understate the rate.
    """
    return dataclasses.replace(
        request.default_path(),
        sl=route.sl,
        sl_source=route.sl_source,
        packet_lifetime=route.packet_lifetime,
        traffic_class=route.traffic_class,
        hop_limit=route.hop_limit,
    )


async def resolve(
    cm_id: Id | RouteQuery, destination: IpAddress | GidAddress, deadline: float
) -> None:
    """Resolves the address, and then the route."""
    try:
        for seconds in _ADDRESS_TRIES:
            cm_id.resolve_address(destination, seconds)
            event = await cm_id.next_event(deadline, f"resolve {destination}")
            if event.errno != errno.ETIMEDOUT:
                break
        if event.type is EventType.ADDR_RESOLVED:
            cm_id.resolve_route(_ROUTE_TIMEOUT)
            event = await cm_id.next_event(deadline, f"find a route to {destination}")
    except VerbsError as error:
        raise _no_route(error.errno or errno.EIO, destination) from None
    if event.type is not EventType.ROUTE_RESOLVED:
        raise _no_route(event.errno, destination)


def source_address(port: Port, peer: Gid, source: Gid | None = None) -> IpAddress | None:
    """The address to bind to so that traffic to `peer` leaves by `port`.

    Only RoCE lists a port's IP addresses among its GIDs. Elsewhere the routing table decides.
    """
    if port.device.transport is Transport.IWARP or is_infiniband(port):
        return IpAddress(source.ip) if source and any(source) else None
    entry = port.select_gid(address=source, peer=peer)
    return IpAddress(entry.gid.ip, ifindex=entry.ifindex)


def route_of(cm_id: Id, port: Port, traffic_class: int | None = None) -> Path:
    """The path of a resolved identifier. On iWARP it is made up of the two IP addresses."""
    if path := cm_id.path:
        # On RoCE the kernel keeps a MAC address where the LIDs would be.
        return path if is_infiniband(port) else dataclasses.replace(path, dlid=0, slid=0)
    return Path(
        dgid=Gid(cm_id.destination.ip),
        sgid=Gid(cm_id.source.ip),
        sl_source="route",
        mtu=port.query().active_mtu,
        traffic_class=traffic_class or 0,
    )


def is_infiniband(port: Port) -> bool:
    return port.query().link_layer is LinkLayer.INFINIBAND


def _not_on(port: Port, destination: IpAddress | GidAddress) -> NoRoute:
    return NoRoute(errno.ENETUNREACH, f"the route to {destination} is not on {port.device.name}")


def _no_route(code: int, destination: IpAddress | GidAddress) -> NoRoute:
    if code == errno.ETIMEDOUT:
        code, cause = errno.EHOSTUNREACH, "nothing answers at that address"
    elif code == errno.ENODEV:
        cause = "its network interface has no RDMA device"
    else:
        cause = os.strerror(code)
    return NoRoute(code, f"rdma_cm finds no route to {destination}: {cause}")
