"""Checksum offload, on the profiles of an adapter that has it and of one that only claims it."""

import shutil

import pytest

from tests.ipoib.test_infiniband import new_subnet, up
from tests.ipoib.traffic import arrives, new_socket, transfer
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("ibsim"), reason="needs ibsim and OpenSM")

PACKETS = 2**20 // 4096  # at least so many in one transfer


def offloaded(node):
    stats = node.status()["stats"]
    assert "bad_checksum" not in stats["drops"]
    return stats["tx_checksums_offloaded"], stats["rx_checksums_offloaded"]


@pytest.fixture(scope="module")
def mlx4(privilege, tmp_path_factory):
    """The second host computes and checks every checksum itself."""
    with (
        new_subnet(tmp_path_factory.mktemp("subnet"), like="mlx4-ib") as subnet,
        subnet.hosts("node1") as offloading,
        subnet.hosts("node2", options=["--no-offload"]) as plain,
    ):
        yield up(offloading + plain)


def test_tcp_is_left_to_the_adapter_both_ways(mlx4):
    offloading, plain = mlx4
    transfer(offloading, plain)
    transfer(plain, offloading)
    assert min(offloaded(offloading)) >= PACKETS
    assert offloaded(plain) == (0, 0)


def test_udp_of_an_odd_length_is_left_to_the_adapter(mlx4):
    offloading, plain = mlx4
    with new_socket(offloading, plain.address) as out, new_socket(plain, plain.address) as into:
        into.bind(address := (plain.address, 5000))
        eventually(lambda: arrives(out, address, into))
        before, _ = offloaded(offloading)
        eventually(lambda: arrives(out, address, into, b"odd" * 333))
    assert offloaded(offloading)[0] > before


def test_ipv6_is_not(mlx4):
    offloading, plain = mlx4
    before, _ = offloaded(offloading)
    transfer(offloading, plain, address="2001:db8::2")
    assert offloaded(offloading)[0] == before


def test_an_adapter_that_only_claims_it_is_not_asked(privilege, tmp_path):
    with new_subnet(tmp_path, like="mlx5-ib") as subnet, subnet.hosts("node1", "node2") as nodes:
        transfer(*up(nodes))
        assert [offloaded(node) for node in nodes] == [(0, 0), (0, 0)]
