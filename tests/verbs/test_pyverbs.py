import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import ibpy
from ibpy import QPType
from ibpy._conformance.links import EVERY_RIGHT, GRH, filled, one, pattern
from ibpy.lab._loopback import own_queues
from ibpy.verbs import pyverbs as bridge
from tests.waiting import eventually

DEBIAN_PYTHON, DEBIAN_PACKAGES = "/usr/bin/python3", "/usr/lib/python3/dist-packages"


@pytest.fixture(scope="module")
def peer():
    """Calls a method of pyverbs_peer.Peer, which runs on the other rxe device."""
    command = [DEBIAN_PYTHON, Path(__file__).with_name("pyverbs_peer.py"), "rxe1"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:

        def call(*command):
            print(json.dumps(command), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield call


@pytest.fixture
def rxe0():
    with ibpy.open("rxe0") as device:
        yield device


def own_qp(device, kind):
    queues = own_queues(device)
    return queues.pop("pd").create_qp(kind, **queues)


def meet(device, peer, kind):
    qp, theirs = own_qp(device, kind), peer("create", kind)
    qp.connect(ibpy.Endpoint(gid=theirs["gid"], qp_num=theirs["qp_num"], qp_type=kind, mtu=1024))
    peer("connect", qp.endpoint.gid.hex(":", 2), qp.qp_num, qp.endpoint.psn)
    return qp, ibpy.RemoteRegion(theirs["address"], 65536, theirs["rkey"])


@pytest.mark.guest
@pytest.mark.parametrize(("kind", "length", "skip"), [(QPType.RC, 9000, 0), (QPType.UD, 900, GRH)])
def test_sends_cross_in_both_directions(rxe0, peer, kind, length, skip):
    qp, _ = meet(rxe0, peer, kind)
    there, back, inbox = pattern(length, 1), pattern(length, 2), qp.pd.alloc(skip + length)
    peer("receive")
    qp.post_send(there)
    assert peer("complete") == [0, skip + length]
    assert peer("show", length, skip) == there.hex()
    qp.post_recv(inbox)
    peer("fill", back.hex())
    assert peer("post", "SEND", length)[0] == 0
    assert (one(qp.recv_cq).byte_len, inbox.view[skip:]) == (len(inbox), back)


@pytest.mark.guest
def test_writes_and_reads_cross_in_both_directions(rxe0, peer):
    qp, theirs = meet(rxe0, peer, QPType.RC)
    ours = filled(qp, pattern(9000, 1), EVERY_RIGHT)
    qp.post_write(ours, theirs)
    one(qp.send_cq)
    assert peer("show", 9000) == pattern(9000, 1).hex()
    peer("fill", pattern(9000, 2).hex())
    qp.post_read(ours, theirs)
    one(qp.send_cq)
    assert ours.view == pattern(9000, 2)
    peer("fill", pattern(9000, 3).hex())
    assert peer("post", "RDMA_WRITE", 9000, ours.address, ours.rkey)[0] == 0
    assert ours.view == pattern(9000, 3)
    ours.view[:] = pattern(9000, 4)
    assert peer("post", "RDMA_READ", 9000, ours.address, ours.rkey)[0] == 0
    assert peer("show", 9000) == pattern(9000, 4).hex()


@pytest.fixture
def pyverbs_importable(monkeypatch):
    """Debian's build, if it fits this Python."""
    monkeypatch.setattr(sys, "path", [*sys.path, DEBIAN_PACKAGES])
    pytest.importorskip("pyverbs.qp")


@pytest.mark.guest
@pytest.mark.usefixtures("pyverbs_importable")
def test_a_pyverbs_qp_connects_with_our_choices(rxe0):
    from tests.verbs.pyverbs_peer import Peer

    theirs, ours = Peer("rxe1"), own_qp(rxe0, QPType.RC)
    theirs.create(QPType.RC)
    with theirs.context, ibpy.open("rxe1") as rxe1:
        endpoint = bridge.endpoint_of(rxe1, theirs.qp, psn=99)
        theirs.qp.to_rts(bridge.qp_attr(rxe1, endpoint, ours.endpoint))
        ours.connect(endpoint)
        ours.post_write(pattern(9000), ibpy.RemoteRegion(theirs.mr.buf, 9000, theirs.mr.rkey))
        eventually(lambda: theirs.show(9000) == pattern(9000).hex())
        inbox = ours.pd.alloc(9000)
        ours.post_recv(inbox)
        assert theirs.post("SEND", 9000)[0] == 0
        assert (one(ours.recv_cq).ok, inbox.view) == (True, pattern(9000))


@pytest.mark.usefixtures("pyverbs_importable")
def test_paths_and_endpoints_survive_the_round_trip():
    with ibpy.open("soft0") as device, ibpy.open("soft1") as other:
        local, peer = own_qp(device, QPType.RC).endpoint, own_qp(other, QPType.RC).endpoint
        path = ibpy.Path(
            dgid=peer.gid, sgid=local.gid, sl=5, sl_source="override", mtu=peer.mtu, rate_gbps=40,
            traffic_class=96, flow_label=7, hop_limit=9,
        )  # fmt: skip
        assert bridge.path_of(device, bridge.ah_attr(device, path)) == path
        attr = bridge.qp_attr(device, local, peer, path=replace(path, mtu=512))
        assert bridge.path_of(device, attr) == replace(path, mtu=512)
        assert bridge.peer_of(device, attr) == replace(peer, mtu=512)


def test_without_pyverbs_the_error_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyverbs.addr", None)
    with ibpy.open("soft0") as device, pytest.raises(ibpy.NotSupported, match="python3-pyverbs"):
        bridge.ah_attr(device, ibpy.Path(dgid="192.0.2.2"))
