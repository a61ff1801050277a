"""`rdma link add`, as a netlink request. pyroute2 has the transport but not this family."""

from pyroute2.netlink import NLM_F_ACK, NLM_F_REQUEST, nlmsg
from pyroute2.netlink.nlsocket import NetlinkSocket

# From <rdma/rdma_netlink.h>.
_NETLINK_RDMA = 20
_NLDEV_NEWLINK = 5 << 10 | 3


class _NewLink(nlmsg):  # type: ignore[misc]
    nla_map = ((2, "DEV_NAME", "asciiz"), (51, "NDEV_NAME", "asciiz"), (65, "LINK_TYPE", "asciiz"))


def add_link(name: str, kind: str, wire: str) -> None:
    request = _NewLink()
    request["attrs"] = [("DEV_NAME", name), ("NDEV_NAME", wire), ("LINK_TYPE", kind)]
    with NetlinkSocket(family=_NETLINK_RDMA) as netlink:
        list(netlink.nlm_request(request, _NLDEV_NEWLINK, NLM_F_REQUEST | NLM_F_ACK))
