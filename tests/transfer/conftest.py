import pytest

import ibpy
from tests.cm.conftest import NEEDS, make_net

from .support import Ends


@pytest.fixture(params=NEEDS)
def each_provider(request, rdma_device):
    """Each provider on each device that supports it."""
    for net in make_net(rdma_device, request.param):
        yield Ends(net)


@pytest.fixture
def ends(rdma_device):
    """One provider, for what does not depend on it."""
    provider = "socket" if rdma_device.supports(ibpy.Feature.DIRECT_CONNECT) else "rdmacm"
    for net in make_net(rdma_device, provider):
        yield Ends(net)
