"""ibpy against Linux's own IPoIB driver. These run under `ibpy lab run --on vm-ib`.

ib0 stays in the guest's first namespace, and each interface of ibpy's gets one of its own.
"""

import os
from pathlib import Path

import pytest

from ibpy import lab
from ibpy.lab.soft import SoftFabric
from ibpy.sa import SAClient
from tests.linux.nodes import OtherHost, ibpy_node, linux_node

# node1 has Linux's port, and node2 the other host's.
MORE_PARTITIONS = """
LinuxFull=0x0041, ipoib : 0x0002c90300000021=full, 0x0002c90300000031=limited ;
LinuxLimited=0x0042, ipoib : 0x0002c90300000021=limited, 0x0002c90300000031=full ;
"""


@pytest.fixture(scope="session", autouse=True)
def _in_lab():
    if getattr(lab.current(), "name", None) != "vm-ib":
        pytest.skip("needs Linux's ib0: run under `ibpy lab run --on vm-ib`")
    with Path(os.environ["IBPY_IBSIM_DIR"], "partitions.conf").open("a") as partitions:
        partitions.write(MORE_PARTITIONS)


@pytest.fixture(scope="session")
def fabric():
    with SoftFabric.attach(os.environ["IBPY_SOFT_FABRIC"]) as attached:
        yield attached


@pytest.fixture(scope="session")
def sa():
    with SAClient() as client:
        yield client


@pytest.fixture(scope="session")
def node2(tmp_path_factory):
    with OtherHost("node2", tmp_path_factory.mktemp("node2")) as host:
        yield host


@pytest.fixture
def linux():
    """ib0, with addresses that end in 1."""
    with linux_node() as node:
        yield node


@pytest.fixture
def peer(node2):
    """ibpy on another host's port, with addresses that end in 2."""
    with ibpy_node(2, host=node2) as node:
        yield node


@pytest.fixture
def sibling():
    """ibpy on ib0's port, with addresses that end in 3."""
    with ibpy_node(3) as node:
        yield node
