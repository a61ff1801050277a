import functools
import os

import pytest

import ibpy
from ibpy.testing._needs import skip_unless
from ibpy.testing._selection import is_embedded, peer_of

from .support import Net, address_of

NEEDS = {"rdmacm": "rdma_cm", "socket": "direct_connect"}


@functools.cache
def host_of(name, _fabric):
    with ibpy.open(name) as device:
        return address_of(device)


def make_net(device, provider):
    skip_unless(device, ["rc", NEEDS[provider]])
    host, twin = host_of(device.name, os.environ.get("IBPY_SOFT_FABRIC")), peer_of(device.name)
    infiniband = device.port.query().link_layer is ibpy.LinkLayer.INFINIBAND
    if provider == "rdmacm" and (infiniband or device.transport is ibpy.Transport.IWARP):
        twin = None  # only on RoCE does a device tell which address to connect from
        host = "192.0.2.1" if is_embedded(device.name) else host
    net = Net(provider, host, device.name, twin or device.name)
    with net.stack:
        yield net


@pytest.fixture(params=NEEDS)
def net(request, rdma_device):
    """Each provider on each device that supports it."""
    yield from make_net(rdma_device, request.param)


@pytest.fixture
def socket_net(rdma_device):
    yield from make_net(rdma_device, "socket")


@pytest.fixture
def rdmacm_net(rdma_device):
    yield from make_net(rdma_device, "rdmacm")


@pytest.fixture
def rxe():
    """For guest tests: "auto" on rxe1's address, with no device named."""
    net = Net("auto", "192.0.2.2", None, None)
    with net.stack:
        yield net


@pytest.fixture
def siw():
    net = Net("auto", "198.51.100.1", None, None)
    with net.stack:
        yield net
