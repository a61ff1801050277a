from contextlib import ExitStack, suppress

import pytest

from ibpy import LinkLayer, Path
from ibpy._conformance.deviations import DEVIATIONS
from ibpy._conformance.links import link, rc, uc, ud  # noqa: F401
from ibpy._rdmacm.identifier import Unavailable
from ibpy._rdmacm.multicast import Groups


@pytest.fixture(autouse=True)
def _known_deviation(request, rdma_device):
    for kind, deviations in DEVIATIONS.items():
        reason = deviations.get(request.node.originalname)
        if reason and (rdma_device.name.startswith(kind) or kind == rdma_device.transport.name):
            request.applymarker(pytest.mark.xfail(reason=reason))


@pytest.fixture
def group(rdma_device):
    """The path to a multicast group that the fabric delivers."""
    with ExitStack() as stack:
        path = Path(dgid="ff12:401b:ffff::7", dlid=0xC007)
        if rdma_device.port.query().link_layer is LinkLayer.ETHERNET:
            with suppress(Unavailable):
                path = stack.enter_context(Groups(rdma_device.port)).join("239.1.2.7")
        yield path
