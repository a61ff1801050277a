import pytest

from ibpy import Path
from ibpy._conformance.deviations import DEVIATIONS
from ibpy._conformance.links import link, rc, uc, ud  # noqa: F401
from ibpy._rdmacm.identifier import Unavailable
from ibpy._rdmacm.multicast import Groups


@pytest.fixture(autouse=True)
def _known_deviation(request, rdma_device_name):
    for driver, deviations in DEVIATIONS.items():
        reason = deviations.get(request.node.originalname)
        if reason and rdma_device_name.startswith(driver):
            request.applymarker(pytest.mark.xfail(reason=reason))


@pytest.fixture
def group(rdma_device):
    """The path to a multicast group that the fabric delivers."""
    try:
        groups = Groups(rdma_device.port)
    except Unavailable:
        yield Path(dgid="ff12:401b:ffff::7", dlid=0xC007)
    else:
        with groups:
            yield groups.join("239.1.2.7")
