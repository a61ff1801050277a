"""The fixtures. A test that uses one runs once on each device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

import ibpy
from ibpy.testing._evidence import EVIDENCE, Evidence
from ibpy.testing._hosts import Host, hosts_on
from ibpy.testing._needs import skip_unless
from ibpy.testing._pairs import Pair, pair_on
from ibpy.testing._selection import far_end_of, is_embedded, peer_of, selection
from ibpy.testing._summary import DEVICE_PROPERTY, add_note
from ibpy.testing._testbed import TESTBED

if TYPE_CHECKING:
    from ibpy.ipoib._internal import Node
    from ibpy.sa import SAClient
    from ibpy.testing._faults import EmbeddedFaults, RealFaults
    from ibpy.verbs import Device


@pytest.fixture(scope="session")
def rdma_device_name(request: pytest.FixtureRequest) -> str:
    """The name of the device under test, for fixtures of a wider scope than one test."""
    name: str = getattr(request, "param", None) or selection(request.config).devices[0]
    request.config.stash[TESTBED].begin(name)  # collection cannot see `getfixturevalue`
    return selection(request.config).name_of(name)


@pytest.fixture
def rdma_device(request: pytest.FixtureRequest, rdma_device_name: str) -> Iterator[Device]:
    """An open device, which is also the one that `ibpy.open()` gives during the test."""
    request.config.stash[TESTBED].begin(rdma_device_name)
    with ibpy.open(rdma_device_name) as device:
        if DEVICE_PROPERTY not in dict(request.node.user_properties):  # by `getfixturevalue`
            request.node.user_properties.append((DEVICE_PROPERTY, rdma_device_name))
        for marker in request.node.iter_markers("rdma"):
            skip_unless(device, marker.args, for_children="rdma_hosts" in request.fixturenames)
        evidence = request.node.stash[EVIDENCE] = Evidence(device)
        yield device
        evidence.note_open_objects()


@pytest.fixture
def rdma_hosts(request: pytest.FixtureRequest, rdma_device: Device) -> Iterator[tuple[Host, Host]]:
    """Two ends for programs, each with `.device` and `.address`. `faults` acts on the first."""
    with hosts_on(rdma_device, request.config.stash[TESTBED]) as hosts:
        yield hosts


@pytest.fixture
def _far_device(request: pytest.FixtureRequest, rdma_device: Device) -> Iterator[Device]:
    """Where a pair's second end goes. rxe's own loopback would bypass the wire and its faults."""
    if "faults" in request.fixturenames and rdma_device.name.startswith("rxe"):
        from ibpy.lab._internal import wire_of

        if wire_of(rdma_device.name):
            with ibpy.open(peer_of(rdma_device.name)) as peer:
                yield peer
            return
    yield rdma_device


@pytest.fixture
def rc_pair(
    request: pytest.FixtureRequest, rdma_device: Device, _far_device: Device
) -> Iterator[Pair]:
    """Two connected RC ends, each with `.qp`, `.pd`, `.send_cq` and `.recv_cq`."""
    skip_unless(rdma_device, ["rc"])
    yield from _owned_by_fixture(request, pair_on(rdma_device, _far_device, ibpy.QPType.RC))


@pytest.fixture
def ud_pair(
    request: pytest.FixtureRequest, rdma_device: Device, _far_device: Device
) -> Iterator[Pair]:
    """Two UD ends. Send with `a.qp.post_send(data, to=b.endpoint)`."""
    skip_unless(rdma_device, ["ud"])
    yield from _owned_by_fixture(request, pair_on(rdma_device, _far_device, ibpy.QPType.UD))


def _owned_by_fixture(
    request: pytest.FixtureRequest, making: AbstractContextManager[Pair]
) -> Iterator[Pair]:
    """What a pair is made of is not the test's to close, so keeping it is no leak."""
    with making as pair:
        for end in pair:
            cqs = end.send_cq, end.recv_cq
            parts = end.pd, *cqs, *(cq.channel for cq in cqs)
            request.node.stash[EVIDENCE].fixture_owned.update(parts)
        yield pair
    for end in pair:
        end.pd._bounce.clear()


@pytest.fixture
def ipoib_link(rdma_device: Device) -> Iterator[tuple[Node, Node]]:
    """Two nodes of an IP link, each with `.interface`, `.namespace`, `.address` and `.address6`."""
    from ibpy.ipoib._internal import linked_pair

    skip_unless(rdma_device, ["ip_link"])
    far = far_end_of(rdma_device)
    with linked_pair(rdma_device, rdma_device if far == rdma_device.name else far) as nodes:
        yield nodes


@pytest.fixture
def sa_client(rdma_device: Device) -> Iterator[SAClient]:
    """A client of the subnet administrator, on InfiniBand or under `ibpy lab run --on ibsim`."""
    from ibpy.sa import SAClient

    skip_unless(rdma_device, ["sa"])
    with SAClient(rdma_device) as client:
        yield client


@pytest.fixture
def faults(
    request: pytest.FixtureRequest, rdma_device: Device
) -> Iterator[EmbeddedFaults | RealFaults]:
    """Makes the device misbehave until the test ends. A fault that it cannot have is a skip."""
    from ibpy.testing._faults import EmbeddedFaults, RealFaults

    request.config.stash[TESTBED].lock.acquire(exclusive=True)
    report = partial(add_note, request.node)
    with ExitStack() as stack:
        if is_embedded(rdma_device.name):
            yield stack.enter_context(EmbeddedFaults(rdma_device.name, report))
        else:
            yield RealFaults(rdma_device, report, stack)


@pytest.fixture
def pyverbs_context(rdma_device: Device) -> Iterator[Any]:
    """The device under test as a `pyverbs.device.Context`."""
    pyverbs = pytest.importorskip("pyverbs.device", reason="pyverbs is not installed")
    if rdma_device.name not in [device.name for device in ibpy.devices()]:
        pytest.skip(f"pyverbs sees {rdma_device.name} only under `ibpy lab run --on soft`")
    with closing(pyverbs.Context(name=rdma_device.name)) as context:
        yield context
