"""Why a connection was not made."""

from ibpy._errors import Error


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
