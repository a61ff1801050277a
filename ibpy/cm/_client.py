"""`connect`: which provider is tried, on which address, and when the next takes over."""

from __future__ import annotations

import errno
from typing import Unpack

from ibpy._errors import Error, InvalidArgument, Timeout
from ibpy._rdmacm import IpAddress, Unavailable
from ibpy.cm import _addresses, _rdmacm, _socket
from ibpy.cm._addresses import Address
from ibpy.cm._connection import Connection, log
from ibpy.cm._draft import Draft, SetupFailed, words
from ibpy.cm._errors import ConnectError, Refused, Unreachable
from ibpy.cm._private_data import MAX_REQUEST, BytesLike, checked
from ibpy.cm._settings import SECRET_NEEDS_SOCKET, Callback, Provider, QueueOptions, Settings, known
from ibpy.cm._waiting import Asynchronous, Blocking, Waiter, seconds
from ibpy.verbs import Device, Transport


def connect(
    address: Address,
    *,
    provider: Provider = "auto",
    setup: Callback | None = None,
    private_data: BytesLike = b"",
    device: Device | str | None = None,
    timeout: float | None = 10.0,
    source: str | None = None,
    secret: BytesLike | str | None = None,
    traffic_class: int = 0,
    **queues: Unpack[QueueOptions],
) -> Connection:
    """Connects to a listener, and returns once the queue pair can send.

    Args:
        address: `(host, port)` or "host:port". Each address of a name is tried in turn.
        provider: "rdmacm", "socket", or "auto" for the first of those that works.
        setup: called once with the connection before the peer can send. Post receives there.
        private_data: up to 48 bytes for the listener, which sees them before it accepts.
        device: a name or an open device. By default the route to `address` picks it.
        timeout: seconds for everything together, or None.
        source: the local IP address to connect from.
        secret: the listener's secret. Only the socket provider can check one.
        traffic_class: the IP type of service. The SL follows from it.
        **queues: see `QueueOptions`.

    Raises:
        Refused: nobody listens there.
        Unreachable: the name, the host or a path to it cannot be found.
        Rejected: the listener's application said no.
        HandshakeError: the listener went away, failed, or has another secret.
        NotSupported: the provider cannot work here, and no other may.
        Timeout: the time ran out; the message says at which step.
    """
    own = checked(private_data, MAX_REQUEST, "a client's private_data")
    settings = Settings(provider, setup, own, device, secret, traffic_class, **known(queues))
    waiter = Blocking(seconds(timeout))
    return waiter.run(_connect(address, source, settings, waiter))


async def connect_async(
    address: Address,
    *,
    provider: Provider = "auto",
    setup: Callback | None = None,
    private_data: BytesLike = b"",
    device: Device | str | None = None,
    timeout: float | None = 10.0,
    source: str | None = None,
    secret: BytesLike | str | None = None,
    traffic_class: int = 0,
    **queues: Unpack[QueueOptions],
) -> Connection:
    """As `connect`, without blocking the event loop. Cancelling it releases everything."""
    own = checked(private_data, MAX_REQUEST, "a client's private_data")
    settings = Settings(provider, setup, own, device, secret, traffic_class, **known(queues))
    return await _connect(address, source, settings, Asynchronous(seconds(timeout)))


async def _connect(
    address: Address, source: str | None, settings: Settings, waiter: Waiter
) -> Connection:
    host, port = _addresses.split(address, lowest_port=1)
    if not host:
        raise InvalidArgument("connect needs a host, such as 192.0.2.2")
    local = None if source is None else _addresses.local(source)
    try:
        with waiter.closing_on_failure(Draft(settings)) as draft:
            return await _try_addresses(draft, host, port, local, waiter)
    except SetupFailed as failed:
        error = failed.__cause__
    except (ConnectError, Timeout) as failure:
        _reword(failure, f"cannot connect to {_addresses.join(host, port)}: {words(failure)}")
        raise
    assert error is not None
    raise error


async def _try_addresses(
    draft: Draft, host: str, port: int, source: IpAddress | None, waiter: Waiter
) -> Connection:
    found = _addresses.literal(host, port) or await waiter.call(
        "looking up its name", _addresses.look_up, host, port
    )
    found = [each for each in found if source is None or each.ip.version == source.ip.version]
    failure: Error = Unreachable(errno.EAFNOSUPPORT, f"it has no address in the family of {source}")
    for address in found:
        draft.start_over()
        try:
            return await _try_providers(draft, address, source, waiter)
        except (Refused, Unreachable) as error:
            if not isinstance(failure, Refused):  # a host that answered says the most
                failure = error
    raise failure


async def _try_providers(
    draft: Draft, address: IpAddress, source: IpAddress | None, waiter: Waiter
) -> Connection:
    async def socket_answers() -> bool:
        try:
            (await _socket.open_link(address, source, waiter, waiter.halfway)).close()
        except (ConnectError, Timeout):
            return False
        return True

    settings = draft.settings
    if settings.provider == "rdmacm":
        return await _rdmacm.dial(draft, address, source, waiter, None)
    if settings.provider == "socket":
        return await _socket.dial(draft, address, source, waiter)

    draft.fallback_reason = None
    if settings.key is not None:
        reason = SECRET_NEEDS_SOCKET
    else:
        try:
            return await _rdmacm.dial(draft, address, source, waiter, socket_answers)
        except (Unavailable, Unreachable, Refused) as error:
            on_iwarp = draft.device is not None and draft.device.transport is Transport.IWARP
            if on_iwarp and not isinstance(error, Unavailable):
                raise
            reason = words(error)
    log.info("connecting to %s through a socket: %s", address, reason)
    draft.start_over()
    draft.fallback_reason = reason
    try:
        return await _socket.dial(draft, address, source, waiter)
    except (Refused, Unreachable) as error:
        _reword(error, f"{words(error)} (and before that: {reason})")
        raise


def _reword(error: OSError, message: str) -> None:
    if error.errno is None:
        error.args = (message,)
    else:
        error.args, error.strerror = (error.errno, message), message
