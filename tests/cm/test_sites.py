"""Hosts as sites have them: their own settings, several subnets, devices that come and go."""

import contextlib
import ctypes
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ibpy
import ibpy.cm
from ibpy import QPType
from ibpy.ipoib._transport.joins import IgmpJoins
from ibpy.lab._internal import own_queues
from ibpy.verbs._addressing.site import CONFIGFS
from ibpy.verbs._internal import is_embedded
from tests.processes import in_fork, run_script
from tests.waiting import eventually

from .support import PATIENCE, carries, ip, post_receive

guest = pytest.mark.guest


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def new_qp(device, kind=QPType.RC):
    queues = own_queues(device)
    return queues.pop("pd").create_qp(kind, **queues)


def has_gid(name, address):
    with ibpy.open(name) as device:
        return ibpy.Gid(address) in [entry.gid for entry in device.port.gids()]


def delete_device(name):
    """librdmacm holds it open, until ibpy has seen it go."""
    with ibpy.open(name) as device:
        deleting = subprocess.Popen(["rdma", "link", "delete", name])
        eventually(lambda: device._read_events() or device._events.device_failed)
    assert deleting.wait(PATIENCE) == 0


@pytest.fixture
def new_rxe(rxe):
    """new_rxe(name) puts an rxe device on a new interface, both of that name."""

    def make(name, address=None, link="type dummy"):
        if link:
            ip(f"link add {name} {link}")
            rxe.stack.callback(ip, f"link delete {name}")
        shell(f"echo 0 > /proc/sys/net/ipv6/conf/{name}/accept_dad; ip link set {name} up")
        if address:
            ip(f"address add {address} dev {name}")
        shell(f"rdma link add {name} type rxe netdev {name}")
        rxe.stack.callback(delete_device, name)
        eventually(lambda: not address or has_gid(name, address.partition("/")[0]))

    return make


@guest
def test_the_sites_type_of_service_applies_unless_the_caller_gives_one(rxe, new_rxe):
    new_rxe("tos0", "203.0.113.5/32")
    shell(f"""mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
        mkdir {CONFIGFS}/tos0; echo 104 > {CONFIGFS}/tos0/ports/1/default_roce_tos""")
    rxe.host = "203.0.113.5"
    with ibpy.open("tos0") as device:
        datagram = new_qp(device, QPType.UD)
        assert datagram._destination_for_post(datagram.endpoint).ah.path.traffic_class == 104
        Path(CONFIGFS, "tos0").rmdir()  # the setting stays, and only rdma_cm knows it now
        for given, wanted in (None, 104), (0, 0), (32, 32):
            qp = new_qp(device)
            qp.connect(qp.endpoint, traffic_class=given, timeout=PATIENCE)
            qps = [qp]
            for provider in "rdmacm", "socket":
                qps += [conn.qp for conn in rxe.pair(provider=provider, traffic_class=given)]
            assert [each.query().traffic_class for each in qps] == [wanted] * 5


@guest
def test_the_ip_links_groups_have_the_sites_type_of_service(monkeypatch):
    monkeypatch.setenv("IBPY_TRAFFIC_CLASS", "104")
    with (
        ibpy.open("rxe0") as device,
        contextlib.closing(IgmpJoins(device.port, device.port.select_gid().gid, None)) as joins,
    ):
        assert joins.join(ibpy.Gid("ff12:401b::1"), send_only=False).path.traffic_class == 104


def test_the_environments_class_and_sl_apply_unless_the_caller_gives_one(net, monkeypatch):
    monkeypatch.setenv("IBPY_TRAFFIC_CLASS", " 0x68 ")
    monkeypatch.setenv("IBPY_SL", "3")
    client, _ = net.pair()
    assert (client.path.traffic_class, client.path.sl) == (0x68, 3)
    client, _ = net.pair(traffic_class=0, sl=0)
    assert (client.path.traffic_class, client.path.sl) == (0, 0)


@pytest.mark.rdma("direct_connect")
def test_the_mtu_ack_timeout_and_flow_label_reach_the_queue_pair(net):
    client, server = net.pair(ack_timeout=19, flow_label=0x12345)
    assert (client.qp.query().timeout, client.path.flow_label) == (19, 0x12345)
    assert carries(client, server)
    pair = net.pair({"provider": "auto"}, provider="auto", mtu=512)
    assert [conn.qp.query().path_mtu for conn in pair] == [512, 512]
    assert carries(*pair, bytes(3000))


@guest
@pytest.mark.parametrize("provider", ["auto", "rdmacm"])
def test_a_listener_with_a_smaller_mtu_works_or_both_mtus_are_named(rxe, provider):
    ip("link set veth1 mtu 1500")
    rxe.stack.callback(ip, "link set veth1 mtu 9000")
    if provider == "rdmacm":
        with pytest.raises(ibpy.NotSupported, match="MTU 4096, but rxe1:1 takes only 1024"):
            rxe.pair(provider=provider, source="192.0.2.1")
    else:
        client, server = rxe.pair(source="192.0.2.1")
        assert (client.path.mtu, carries(client, server, bytes(4000))) == (1024, True)


@guest
def test_the_gids_come_from_the_subnet_that_both_ports_are_in(rxe, new_rxe):
    new_rxe("left", "198.18.0.1/24", "type veth peer name right")
    new_rxe("right", "203.0.113.2/24", link=None)
    ip("address add 203.0.113.1/24 dev left")
    eventually(lambda: has_gid("left", "203.0.113.1"))
    rxe.host = "127.0.0.1"
    client, server = rxe.pair({"device": "right"}, device="left")
    assert (str(client.path.sgid.ip), str(client.path.dgid.ip)) == ("203.0.113.1", "203.0.113.2")
    assert carries(client, server)


@guest
def test_an_address_of_another_namespace_is_not_sent_from(monkeypatch):
    with ibpy.open("rxe0") as device:
        own = device.port.select_gid()
        foreign = ibpy.GidEntry(0, ibpy.Gid("198.18.0.1"), own.type, own.ifindex)
        monkeypatch.setattr(ibpy.Port, "gids", lambda _: [foreign, own])
        assert device.port.select_gid() == own


@guest
def test_every_way_to_give_a_scope_connects_and_keeps_it(rxe, new_rxe):
    new_rxe("near", link="type veth peer name far")
    new_rxe("far", link=None)
    with ibpy.open("far") as device:
        host = str(eventually(device.port.gids)[0].gid.ip)
    near, far = map(socket.if_nametoindex, ["near", "far"])
    eventually(lambda: host in subprocess.getoutput("ip address show far"))
    listener = rxe.stack.enter_context(ibpy.cm.listen((host, 0, 0, far), setup=post_receive))
    port = listener.address[1]
    assert listener.address[0] == f"{host}%{far}"
    for address, provider in (f"[{host}%near]:{port}", "rdmacm"), ((host, port, 0, near), "socket"):
        options = rxe.connecting(provider=provider)
        with ibpy.cm.connect(address, **options) as client, listener.accept(PATIENCE) as server:
            assert (client.peer[0], client.device.name) == (f"{host}%{near}", "near")
            assert server.peer[0].endswith(f"%{far}")
            assert carries(client, server)


@pytest.mark.parametrize("call", [ibpy.cm.connect, ibpy.cm.listen])
def test_a_link_local_address_without_a_scope_is_explained(call):
    with pytest.raises(ibpy.Error, match="needs its interface, as in fe80::1%eth0"):
        call(("fe80::1", 7471), provider="socket", device="soft0")


@guest
def test_with_other_devices_hidden_the_visible_one_works_and_a_hidden_one_is_explained(rxe):
    def in_container():
        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        shell("""mount --make-rprivate /; cp -a /dev/infiniband /dev/shm/nodes$$
            cd /sys/class/infiniband_verbs
            for n in uverbs*; do grep -qx rxe1 $n/ibdev || rm /dev/shm/nodes$$/$n; done
            mount --bind /dev/shm/nodes$$ /dev/infiniband""")
        script = """if True:
            import ibpy, ibpy.cm
            listener = ibpy.cm.listen(("", 0))
            for provider in "rdmacm", "socket":
                print(ibpy.cm.connect(("192.0.2.2", listener.address[1]), provider=provider).device)
            ibpy.open("siw0")
        """
        return run_script(script)

    done = in_fork(in_container)
    assert done.stdout.split() == ["rxe1", "rxe1"]
    assert "the kernel has 'siw0', but libibverbs does not list it" in done.stderr


def waiters_wake(listener, client, server, remove):
    """What each kind of wait gives once `remove` has run."""
    idle = client.device.create_cq(1)
    waits = [idle.wait, client.recv_cq.wait, server.wait_disconnect, listener.accept]
    with ThreadPoolExecutor(len(waits)) as threads:
        outcomes = [threads.submit(wait, timeout=PATIENCE) for wait in waits]
        eventually(lambda: idle._waiters.wakers and listener._server.waiters.wakers)
        remove()
    return [type(each.exception() or each.result()) for each in outcomes]


@guest
@pytest.mark.parametrize("provider", ["rdmacm", "socket"])
def test_every_waiter_wakes_when_its_device_is_deleted_and_the_next_works(rxe, new_rxe, provider):
    new_rxe("gone", "203.0.113.9/32")
    rxe.host, rxe.provider, deleting = "203.0.113.9", provider, []
    listener = rxe.listen()
    with rxe.connect(listener) as client, rxe.accept(listener) as server:
        command = ["rdma", "link", "delete", "gone"]
        woken = waiters_wake(
            listener, client, server, lambda: deleting.append(subprocess.Popen(command))
        )
    assert (woken[0], woken[2], woken[3]) == (ibpy.VerbsError, str, ibpy.NoDevice)
    assert woken[1] in (ibpy.VerbsError, ibpy.CompletionError)
    assert deleting[0].wait(PATIENCE) == 0
    shell("rdma link add gone type rxe netdev gone")
    eventually(lambda: has_gid("gone", rxe.host))
    assert carries(*rxe.pair())


@guest
def test_a_route_does_not_keep_its_device_from_being_deleted(rxe):
    ip("link add brief type dummy")
    rxe.stack.callback(ip, "link delete brief")
    shell("ip address add 203.0.113.7/32 dev brief; ip link set brief up")
    shell("rdma link add brief type rxe netdev brief")
    eventually(lambda: has_gid("brief", "203.0.113.7"))
    with ibpy.open("brief") as device:
        qp = new_qp(device)
        qp.connect(qp.endpoint, timeout=PATIENCE)
        assert qp.path.sl_source == "route"
    assert subprocess.Popen(["rdma", "link", "delete", "brief"]).wait(PATIENCE) == 0


@pytest.fixture
def _embedded(rdma_device):
    if not is_embedded(rdma_device.name):
        pytest.skip("only the embedded device can be made to fail")


@pytest.mark.usefixtures("_embedded")
def test_a_socket_listener_outlasts_a_device_that_only_failed(net, faults):
    listener = net.listen(provider="socket")
    faults.on(net.device).fail_device()
    eventually(lambda: all(claim.closed for claim in listener._server.acceptors.devices.values()))
    with pytest.raises(ibpy.Timeout):
        listener.accept(0.1)


@pytest.mark.usefixtures("_embedded")
def test_a_listener_ends_with_its_device(net, faults):
    listener = net.listen()
    client, server = net.connect(listener), net.accept(listener)
    woken = waiters_wake(listener, server, client, faults.on(net.device).remove_device)
    assert (woken[0], woken[2], woken[3]) == (ibpy.VerbsError, str, ibpy.NoDevice)
