import pytest

from ibpy.lab.soft import PortSpec, SoftFabric
from tests.lab.soft.support import open_ends


@pytest.fixture
def fabric():
    """A RoCE fabric of the test's own."""
    with SoftFabric.create() as fabric, fabric.activated():
        yield fabric


@pytest.fixture
def subnet(monkeypatch):
    """Two InfiniBand ports, in which `soft1` is a limited member of partition 0x10."""
    monkeypatch.delenv("SIM_HOST", raising=False)
    ports = [
        PortSpec(guid=0x21, lid=12, sm_lid=1, pkeys=[0xFFFF, 0x8010], mtu=2048),
        PortSpec(guid=0x31, lid=13, sm_lid=1, pkeys=[0xFFFF, 0x0010], mtu=2048),
    ]
    with SoftFabric.create(ports) as fabric, fabric.activated():
        yield fabric


@pytest.fixture
def ud(fabric):
    with open_ends("UD") as ends:
        yield ends


@pytest.fixture
def rc(fabric):
    with open_ends("RC") as ends:
        yield ends
