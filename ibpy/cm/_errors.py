"""Why a connection was not made, and cleaning up after that."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from ibpy._errors import Error


class _Closable(Protocol):
    def close(self) -> None: ...


ClosableT = TypeVar("ClosableT", bound=_Closable)


class ConnectError(Error, ConnectionError):
    """A connection could not be made. Everything that the attempt had created is released."""


class Refused(ConnectError, ConnectionRefusedError):
    """Nobody listens at that address and port."""


class Unreachable(ConnectError):
    """The name does not resolve, the host does not answer, or the fabric has no path to it."""


class HandshakeError(ConnectError):
    """The peer went away, could not set up its end, or speaks another protocol."""


class AuthenticationError(HandshakeError):
    """The two ends do not share a secret."""


class Rejected(ConnectError):
    """The listener's application said no. `reason` holds its words, and may be empty."""

    reason: str = ""


class Reject(Error):
    """Raise this in a listener's `setup` to turn the client away, which then gets `Rejected`."""

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        self.reason = str(reason)


def message_of(error: BaseException) -> str:
    """An error's message without "[Errno N]"."""
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def closing_on_failure(resource: ClosableT) -> Iterator[ClosableT]:
    try:
        yield resource
    except BaseException:
        resource.close()
        raise
