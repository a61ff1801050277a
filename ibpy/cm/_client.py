"""`connect`: which provider is tried, on which address, and when the next takes over."""

from __future__ import annotations

import errno
from typing import Unpack

from ibpy._errors import Error, InvalidArgument, Timeout, system_errors
from ibpy._rdmacm import IpAddress, Unavailable
from ibpy._runtime import deadline_after, run_async, run_blocking
from ibpy.cm import _addresses
from ibpy.cm._addresses import Address
from ibpy.cm._builder import ConnectionBuilder, SetupFailed
from ibpy.cm._connection import Connection, log
from ibpy.cm._errors import ConnectError, Refused, Unreachable, closing_on_failure, message_of
from ibpy.cm._private_data import MAX_REQUEST, BytesLike, checked
from ibpy.cm._provider import Provider
from ibpy.cm._providers import providers_for
from ibpy.cm._settings import Callback, ProviderName, QueueOptions, Settings, known
from ibpy.cm._timer import HandshakeTimer
from ibpy.verbs import Device


def connect(
    address: Address,
    *,
    provider: ProviderName = "auto",
    setup: Callback | None = None,
    private_data: BytesLike = b"",
    device: Device | str | None = None,
    timeout: float | None = 10.0,
    source: str | None = None,
    secret: BytesLike | str | None = None,
    traffic_class: int | None = None,
    **queues: Unpack[QueueOptions],
) -> Connection:
    """Connects to a listener, and returns once the queue pair can send.

    Args:
        address: `(host, port)` or "host:port". Each address of a name is tried in turn.
        provider: "rdmacm", "socket", or "auto" for the first of those that works.
        setup: called once with the connection before the peer can send. Post receives there.
        private_data: up to 48 bytes for the listener, which sees them before it accepts.
        device: a name or an open device. By default the route to `address` picks it.
        timeout: seconds for everything together, or None. The SA may take up to half of it.
        source: the local IP address to connect from.
        secret: the listener's secret. Only the socket provider can check one.
        traffic_class: the IP type of service, by default the site's. The SL follows from it.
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
    settings = Settings(setup, own, device, secret, traffic_class, **known(queues))
    builder = ConnectionBuilder(settings, HandshakeTimer(timeout))
    with closing_on_failure(builder):
        return run_blocking(_connect(builder, provider, address, source))


async def connect_async(
    address: Address,
    *,
    provider: ProviderName = "auto",
    setup: Callback | None = None,
    private_data: BytesLike = b"",
    device: Device | str | None = None,
    timeout: float | None = 10.0,
    source: str | None = None,
    secret: BytesLike | str | None = None,
    traffic_class: int | None = None,
    **queues: Unpack[QueueOptions],
) -> Connection:
    """As `connect`, without blocking the event loop. Cancelling it releases everything."""
    own = checked(private_data, MAX_REQUEST, "a client's private_data")
    settings = Settings(setup, own, device, secret, traffic_class, **known(queues))
    builder = ConnectionBuilder(settings, HandshakeTimer(timeout))
    with closing_on_failure(builder):
        return await run_async(_connect(builder, provider, address, source))


async def _connect(
    builder: ConnectionBuilder, provider: str, address: Address, source: str | None
) -> Connection:
    providers = providers_for(provider, has_secret=builder.settings.key is not None)
    host, port = _addresses.split(address, lowest_port=1)
    if not host:
        raise InvalidArgument("connect needs a host, such as 192.0.2.2")
    failure = f"cannot connect to {_addresses.join(host, port)}"
    try:
        with system_errors(failure):
            local = None if source is None else _addresses.local(source)
            return await _try_addresses(builder, providers, host, port, local)
    except SetupFailed as failed:
        from_setup = failed.__cause__
    except (ConnectError, Timeout) as error:
        _reword(error, f"{failure}: {message_of(error)}")
        raise
    assert from_setup is not None
    raise from_setup


async def _try_addresses(
    builder: ConnectionBuilder,
    providers: list[Provider],
    host: str,
    port: int,
    source: IpAddress | None,
) -> Connection:
    found = _addresses.literal(host, port) or await builder.timer.call(
        "looking up its name", _addresses.look_up, host, port
    )
    found = [each for each in found if source is None or each.ip.version == source.ip.version]
    failure: Error = Unreachable(errno.EAFNOSUPPORT, f"it has no address in the family of {source}")
    for address in found:
        builder.fallback_reason = None
        try:
            return await _try_providers(builder, providers, address, source)
        except (Refused, Unreachable) as error:
            if not isinstance(failure, Refused):  # a host that answered says the most
                failure = error
    raise failure


async def _try_providers(
    builder: ConnectionBuilder,
    providers: list[Provider],
    address: IpAddress,
    source: IpAddress | None,
) -> Connection:
    async def fallback_answers() -> bool:
        return await rest[0].probe(address, source, deadline_after(builder.timer.half_the_rest))

    provider, *rest = providers
    builder.start_over()
    try:
        builder.require_usable(provider)
        return await provider.connect(builder, address, source, fallback_answers if rest else None)
    except (Unavailable, Unreachable, Refused) as error:
        if not rest:
            raise
        is_final = builder.device is not None and not rest[0].supports(builder.device)
        if is_final and not isinstance(error, Unavailable):
            raise
        reason = builder.fallback_reason = message_of(error)
    log.info("connecting to %s by the %s provider: %s", address, rest[0].name, reason)
    try:
        return await _try_providers(builder, rest, address, source)
    except (Refused, Unreachable) as error:
        _reword(error, f"{message_of(error)} (and before that: {reason})")
        raise


def _reword(error: OSError, message: str) -> None:
    if error.errno is None:
        error.args = (message,)
    else:
        error.args, error.strerror = (error.errno, message), message
