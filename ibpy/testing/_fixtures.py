"""The fixtures. A test that uses one runs once on each device."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

import ibpy
from ibpy.testing._needs import skip_unless
from ibpy.testing._pairs import Pair, connected, unconnected
from ibpy.testing._selection import is_embedded, selection

if TYPE_CHECKING:
    from ibpy.verbs import Device


@pytest.fixture(scope="session")
def rdma_device_name(request: pytest.FixtureRequest) -> str:
    """The name of the device under test, for fixtures of a wider scope than one test."""
    name: str = getattr(request, "param", None) or selection(request.config).devices[0]
    return name


@pytest.fixture
def rdma_device(request: pytest.FixtureRequest, rdma_device_name: str) -> Iterator[Device]:
    """An open device, which is also the one that `ibpy.open()` gives during the test."""
    if (
        is_embedded(rdma_device_name)
        and not (Path(ibpy.__file__).parent / "verbs/libibpy-soft.so").exists()
    ):
        pytest.skip("the embedded device is not built")
    with ibpy.open(rdma_device_name) as device, pytest.MonkeyPatch.context() as patch:
        for marker in request.node.iter_markers("rdma"):
            skip_unless(device, marker.args)
        patch.setenv("IBPY_DEVICE", rdma_device_name)
        yield device


@pytest.fixture
def rc_pair(rdma_device: Device) -> Pair:
    """Two connected RC ends, each with `.qp`, `.pd`, `.send_cq` and `.recv_cq`."""
    return connected(rdma_device, rdma_device)


@pytest.fixture
def ud_pair(rdma_device: Device) -> Pair:
    """Two UD ends. Send with `a.qp.post_send(data, to=b.endpoint)`."""
    skip_unless(rdma_device, ["ud"])
    return unconnected(rdma_device, rdma_device)
