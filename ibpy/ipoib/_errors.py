from ibpy._errors import Error

SYSTEM_ERRORS = (Error, OSError)
"""What a fabric may raise at any time. The link outlives these."""


class LinkError(Error):
    """An interface or a namespace could not be made or reached, or an interface has failed."""


class Drop(Exception):
    """A packet cannot be sent, and is counted under `reason`."""

    def __init__(self, reason: str, *, unreachable: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.unreachable = unreachable
        """Whether the sender should get an ICMP error."""


def describe(error: BaseException) -> str:
    """An exception's message, without "[Errno 19]"."""
    return getattr(error, "strerror", None) or str(error)
