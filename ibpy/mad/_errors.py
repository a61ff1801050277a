"""How a MAD can fail: loudly for the caller who waits for it, or counted when nobody does."""

from enum import StrEnum

from ibpy._errors import Error


class TransferError(Error):
    """An RMPP transfer was stopped or aborted, by either end. `status` is the RMPP status."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Drop(StrEnum):
    """Why a received MAD went to nobody."""

    NO_AGENT = "no_agent"
    """No agent serves its version, class and method."""
    NO_REQUEST = "no_request"
    """It answers or continues nothing that this port knows of."""
    LATE = "late"
    """Its request was cancelled or had timed out."""
    DUPLICATE = "duplicate"
    MALFORMED = "malformed"
    WRONG_SOURCE = "wrong_source"
    WRONG_CLASS = "wrong_class"
    WRONG_METHOD = "wrong_method"
    OVER_LIMIT = "over_limit"
    """It would pass one of the `RmppLimits`."""
