"""The SL that the SA picks is the one on which the data travels."""

import contextlib
import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy
import ibpy.cm
from ibpy._paths import resolver
from ibpy.lab.soft import SoftFabric
from ibpy.sa import service_id
from tests.lab.ibsim.support import on
from tests.waiting import eventually

SIZE = 64 << 10


@contextlib.contextmanager
def packets_by_sl(host):
    """Afterwards, the dict holds how many packets the host sent on each SL that it used."""
    with SoftFabric.attach() as fabric:
        before = [fabric.port(host).counters(sl)["tx_packets"] for sl in range(16)]
        yield (sent := {})
        after = [fabric.port(host).counters(sl)["tx_packets"] for sl in range(16)]
    sent.update((sl, after[sl] - before[sl]) for sl in range(16) if after[sl] != before[sl])


def transfer(host, type=ibpy.QPType.RC, path=None):
    """Sends a message to another host, and returns the queue pair's path and the counts."""
    command = [
        sys.executable,
        Path(__file__).with_name("peer.py"),
        type.name,
        str(path.mtu if path else 2048),
    ]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ibpy.open() as device, subprocess.Popen(command, env=on(host), **streams) as peer:
        pd, cq = device.alloc_pd(), device.create_cq(256)
        qp = pd.create_qp(type, send_cq=cq, recv_cq=cq)
        print(qp.endpoint.pack().hex(), file=peer.stdin, flush=True)
        endpoint = ibpy.Endpoint.unpack(bytes.fromhex(peer.stdout.readline()))
        with packets_by_sl("node1") as sent:
            if type is ibpy.QPType.RC:
                qp.connect(endpoint, path=path)
                qp.post_send(pd.alloc(SIZE))
            else:
                qp.post_send(b"hello", to=pd.create_ah(path).to(endpoint.qp_num, endpoint.qkey))
            cq.wait(1, timeout=60)
            length, sl = map(int, peer.stdout.readline().split())
        assert (length, [sl]) == (SIZE if type is ibpy.QPType.RC else 45, list(sent))
        return qp.path, sent


def test_a_transfer_is_counted_on_the_policys_sl_and_then_on_the_new_one(sa, edit):
    assert list(transfer("storage", path=sa.path("storage"))[1]) == [5]
    edit("qos-policy.conf", "sl: 5", "sl: 7")
    eventually(lambda: sa.path("storage").sl != 5)
    assert list(transfer("storage", path=sa.path("storage"))[1]) == [7]


def test_a_ud_queue_pair_follows_a_change_of_policy(sa, edit):
    path = sa.path("storage")
    storage = ibpy.Endpoint(gid=path.dgid, lid=path.dlid, qp_num=9, qp_type=ibpy.QPType.UD)
    with ibpy.open() as device:
        cq = device.create_cq(256)
        qp = device.shared_pd.create_qp(ibpy.QPType.UD, send_cq=cq, recv_cq=cq)
        eventually(lambda: qp.destination(storage).ah.path.sl == 5)
        edit("qos-policy.conf", "sl: 5", "sl: 7")
        eventually(lambda: qp.destination(storage).ah.path.sl == 7)


def test_a_plain_connect_asks_the_sa():
    for client in resolver._subnet._clients.value.values():
        client.invalidate()
    path, sent = transfer("storage")
    assert (path.sl, path.sl_source, list(sent)) == (5, "sa", [5])


def test_a_queue_pair_takes_the_paths_smaller_mtu(sa):
    path, sent = transfer("node3", path=sa.path("node3", service_id=service_id(6000)))
    assert (path.mtu, path.rate_gbps, path.packet_lifetime) == (1024, 10, 16)
    assert sent[6] >= SIZE // 1024


def test_a_queue_pair_takes_the_paths_attributes(sa):
    with ibpy.open() as device:
        cq = device.create_cq(256)
        qp = device.shared_pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
        path = sa.path("node3", service_id=service_id(6000), pkey=0x8010)
        with pytest.raises(ibpy.InvalidArgument, match="leads to fe80::2:c903:0:41 .*, not to"):
            qp.connect(qp.endpoint, path=path)
        qp.connect(dataclasses.replace(qp.endpoint, gid=path.dgid, lid=path.dlid), path=path)
        found = qp.query()
        assert (found.sl, found.path_mtu, found.dlid, found.timeout) == (6, 1024, 14, 16 + 1)
        assert device.port.pkeys()[found.pkey_index] == 0x8010


def test_an_address_handle_takes_the_paths_sl(sa):
    assert transfer("node3", ibpy.QPType.UD, sa.path("node3", qos_class=8))[1] == {2: 1}


def test_the_socket_provider_asks_with_the_service_id_of_its_port():
    for port in range(5000, 5100):
        with contextlib.suppress(OSError):
            listener = ibpy.cm.listen(("127.0.0.1", port), provider="socket")
            break
    with listener, ibpy.cm.connect(listener.address, provider="socket", timeout=60) as connection:
        assert (connection.path.sl, connection.path.sl_source) == (1, "sa")


def test_a_connect_to_a_port_that_the_sa_does_not_know_raises():
    with ibpy.open() as device:
        cq = device.create_cq(256)
        qp = device.shared_pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
        with pytest.raises(ibpy.sa.NoPath):
            qp.connect(dataclasses.replace(qp.endpoint, gid=ibpy.Gid("fe80::dead")))
