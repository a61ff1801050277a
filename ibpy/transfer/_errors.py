"""What a transfer can raise, beyond the errors of the verbs and of `ibpy.cm`."""

from ibpy._errors import Error, InvalidArgument


class PeerGone(Error, ConnectionError):
    """The connection is over: the peer has closed it, died, fallen silent or been cut off."""


class NoSuchName(Error, KeyError):
    """No array is exposed under that name, or it has been withdrawn."""

    def __str__(self) -> str:
        return Error.__str__(self)  # a KeyError would put its message in quotes


class NoSuchRow(InvalidArgument, IndexError):
    """An entry of `rows` lies outside the array."""


class ProtocolError(Error):
    """The peer has broken the protocol. Callers see it as the reason for a `PeerGone`."""
