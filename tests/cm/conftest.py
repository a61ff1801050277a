import functools

import pytest

import ibpy
from ibpy.testing._needs import skip_unless
from ibpy.testing._selection import peer_of

from .support import Net, address_of

NEEDS = {"rdmacm": "rdma_cm", "socket": "direct_connect"}


@functools.cache
def host_of(name):
    with ibpy.open(name) as device:
        return address_of(device)


def make_net(device, provider):
    skip_unless(device, [NEEDS[provider]])
    net = Net(provider, host_of(device.name), device.name, peer_of(device.name) or device.name)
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
