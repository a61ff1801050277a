"""Management datagrams: agents, matching, retries and RMPP, over libibumad or in memory."""

from ibpy.mad._agent import Agent
from ibpy.mad._errors import Drop, TransferError
from ibpy.mad._port import MadPort
from ibpy.mad._ports import open
from ibpy.mad._rmpp import RmppLimits
from ibpy.mad._transports.base import PortStatus
from ibpy.mad._transports.memory import MemoryNetwork
from ibpy.mad._wire import Address, Mad, Method

__all__ = [
    "Address",
    "Agent",
    "Drop",
    "Mad",
    "MadPort",
    "MemoryNetwork",
    "Method",
    "PortStatus",
    "RmppLimits",
    "TransferError",
    "open",
]
