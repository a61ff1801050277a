"""IP over InfiniBand (RFC 4391) in user space: a network interface on any RDMA device."""

from ibpy.ipoib._errors import LinkError
from ibpy.ipoib._host.namespace import Namespace
from ibpy.ipoib._interface import Interface
from ibpy.ipoib._status import read_status

__all__ = ["Interface", "LinkError", "Namespace", "read_status"]
