"""What other packages of ibpy may use of `mad`, beyond its public names."""

from ibpy.mad import _smp as smp
from ibpy.mad._driver import Driver
from ibpy.mad._futures import (
    Sink,
    Steps,
    checked_timeout,
    drive,
    drive_into,
    settle,
    settled,
    wait,
    wait_async,
)
from ibpy.mad._ports import check_access, find
from ibpy.mad._request import Request
from ibpy.mad._rmpp import Status
from ibpy.mad._wire import BASE_VERSION, MAD_SIZE, SA_CLASS

__all__ = [
    "BASE_VERSION",
    "MAD_SIZE",
    "SA_CLASS",
    "Driver",
    "Request",
    "Sink",
    "Status",
    "Steps",
    "check_access",
    "checked_timeout",
    "drive",
    "drive_into",
    "find",
    "settle",
    "settled",
    "smp",
    "wait",
    "wait_async",
]
