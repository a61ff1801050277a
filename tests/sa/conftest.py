import pytest

import ibpy.lab
from ibpy.mad import MemoryNetwork
from ibpy.sa import SAClient, _watcher
from tests.sa.fake_sa import FakeSA

# test_live.py runs that folder inside the lab.
LAB = ibpy.lab.current()
collect_ignore = [] if LAB and LAB.name == "ibsim" else ["live"]


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(_watcher, "INTERVAL", 0.02)
    with MemoryNetwork() as network:
        yield network


@pytest.fixture
def fake(network):
    return FakeSA(network, 1)


@pytest.fixture
def port(network, fake):
    return network.attach(2)


@pytest.fixture
def sa(port):
    with SAClient(port, timeout=60) as sa:
        yield sa


@pytest.fixture
def patient(monkeypatch):
    """For counting queries: on a loaded machine, a slow reply would be asked for again."""
    monkeypatch.setattr("ibpy.sa._scheduler.MIN_WAIT", 30)
    monkeypatch.setattr("ibpy.sa._scheduler.MAX_WAIT", 30)
