"""What other packages of ibpy may use of `mad`, beyond its public names."""

from ibpy.mad import _smp as smp
from ibpy.mad._driver import Driver
from ibpy.mad._ports import check_access, find
from ibpy.mad._request import MAX_TIMEOUT, Request, checked_timeout
from ibpy.mad._rmpp import Status
from ibpy.mad._transports.base import Registration
from ibpy.mad._transports.ibsim import IbsimTransport
from ibpy.mad._wire import BASE_VERSION, MAD_SIZE, SA_CLASS

__all__ = [
    "BASE_VERSION",
    "MAD_SIZE",
    "MAX_TIMEOUT",
    "SA_CLASS",
    "Driver",
    "IbsimTransport",
    "Registration",
    "Request",
    "Status",
    "check_access",
    "checked_timeout",
    "find",
    "smp",
]
