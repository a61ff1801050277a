"""rdma_cm as a C program sees it. The cases are in rdma_cm/, and rxe is right about them."""

import functools
import json
import os
import socket
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import ibpy
import ibpy.lab
from ibpy._conformance.links import skipped_if_lacking
from ibpy._conformance.rdma_cm import runner
from ibpy.lab._links import links
from ibpy.lab.faults import Faults
from ibpy.lab.soft import SoftFabric
from ibpy.testing._needs import skip_unless
from ibpy.testing._selection import is_embedded, peer_of

CASES = runner.cases_in(runner.SOURCES)
# These take seconds on rxe. tests/lab/soft runs them on the embedded device every time.
SLOW = "a_full_backlog_delays_a_request", "a_removed_device_ends_its_ids_and_their_peers_hear"
FEATURES = {
    "uc_connects_in_the_infiniband_port_space": ["uc"],
    "members_of_a_group_hear_a_sender": ["multicast"],
}


@pytest.fixture(scope="session")
def program(pytestconfig):
    if not runner.can_build():
        pytest.skip("these cases are in C, and need cc and the headers of librdmacm")
    return runner.build(pytestconfig.cache.mkdir("rdma_cm"))


@functools.cache
def address_of(name):
    with ibpy.open(name) as device:
        if not (ifindex := device.port.select_gid().ifindex):
            pytest.skip(f"{name} names no network interface")
    command = "ip", "-4", "-json", "address", "show", socket.if_indextoname(ifindex)
    return json.loads(subprocess.check_output(command))[0]["addr_info"][0]["local"]


def profile_of(name):
    with SoftFabric.attach() as fabric:
        return fabric.port(name).settings().like


def run_on_embedded(program, case, like):
    with SoftFabric.create(like=like) as fabric, Faults("soft0", fabric) as faults:
        command = program, case, "192.0.2.1", "192.0.2.2"
        runner.run(command, os.environ | fabric.environment(), client=faults)


def run_on_scratch_rxe(program, case):
    """The kernel lets go of a device only when the case has ended, so nothing waits for that."""
    with ExitStack() as stack:
        names = stack.enter_context(links("rxe"))

        def remove_device():
            stack.enter_context(subprocess.Popen(["rdma", "link", "delete", names[0]]))

        command = program, case, *map(address_of.__wrapped__, names)
        runner.run(command, client=SimpleNamespace(remove_device=remove_device))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.soak] * (case in SLOW)) for case in CASES]
)
def test_rdma_cm(rdma_device, program, case):
    name = rdma_device.name
    like = profile_of(name) if is_embedded(name) else None
    if is_embedded(name) and not like:
        return run_on_embedded(program, case, None)
    skip_unless(rdma_device, ["rdma_cm", "rc", *FEATURES.get(case, [])], for_children=bool(like))
    with rdma_device.alloc_pd() as pd, rdma_device.create_cq(2) as cq, skipped_if_lacking():
        pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq).query()  # as the cases do
    lab, iwarp = ibpy.lab.current(), rdma_device.transport is ibpy.Transport.IWARP
    in_guest = bool(lab and lab.name == "vm" and name.startswith("rxe"))
    offered = {
        "any": True,
        "infiniband_cm": not iwarp,
        "roce": not iwarp and rdma_device.port.query().link_layer is ibpy.LinkLayer.ETHERNET,
        "two_devices": peer_of(name),
        "lab_wire": in_guest,
        "removable": in_guest,
    }
    if not offered[CASES[case]]:
        pytest.skip(f"{name} does not meet the need {CASES[case]!r}")
    if like:
        return run_on_embedded(program, case, like)
    if CASES[case] == "removable":
        return run_on_scratch_rxe(program, case)
    return runner.run([program, case, address_of(name), address_of(peer_of(name) or name)])
