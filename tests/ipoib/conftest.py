import pytest

import ibpy
from ibpy.ipoib import LinkError, Namespace
from ibpy.ipoib._pair import linked_pair
from ibpy.lab.faults import Faults
from ibpy.lab.soft import SoftFabric
from ibpy.testing._needs import skip_unless
from ibpy.testing._selection import far_end_of


@pytest.fixture(scope="session")
def privilege():
    try:
        Namespace().close()
    except LinkError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def devices(rdma_device_name, privilege):
    with ibpy.open(rdma_device_name) as device:
        skip_unless(device, ["ip_link"])
        return rdma_device_name, far_end_of(device)


@pytest.fixture(scope="module")
def link(devices):
    """Two nodes that the tests of a module share. Whoever changes them changes them back."""
    with linked_pair(*devices) as nodes:
        yield nodes


@pytest.fixture
def soft_fabric(privilege):
    """A fabric for this test alone."""
    with SoftFabric.create() as fabric, fabric.activated():
        yield fabric


@pytest.fixture
def soft_faults(soft_fabric):
    with Faults("soft0", soft_fabric) as faults:
        yield faults
