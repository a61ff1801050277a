"""Paths where there is no SA to ask."""

import asyncio
import concurrent.futures
import errno
import json
import socket
import threading
from types import SimpleNamespace

import pytest

import ibpy
from ibpy import _rdmacm
from ibpy.cli.path import command
from ibpy.lab._loopback import address_of
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.mad._transports.umad import UDEV_FIX
from ibpy.sa import NodeRecord, NoPath, SAClient, _client
from tests.lab.soft.support import without_rdma_cm
from tests.processes import run_script

NODE3 = ibpy.Gid("fe80::2:c903:0:41")


@pytest.mark.rdma("rdma_cm")
def test_the_path_is_rdma_cms_route(rdma_device):
    address = str(address_of(rdma_device))
    with SAClient(rdma_device) as sa:
        if sa.has_sa:
            pytest.skip("this port has an SA")
        path = sa.path(address)
        assert (path.dgid, path.sl_source, sa.vl(path)) == (ibpy.Gid(address), "route", None)
        assert sa.path(address) is path
        assert asyncio.run(sa.path_async(address, qos_class=0x20)).traffic_class == 0x20
        assert (sa.path(address, sl=3).sl, sa.paths([(address, {"sl": 3})])[0].sl_source) == (
            (3, "override")
        )
        with pytest.raises(ibpy.NotSupported, match="only InfiniBand has an SA"):
            sa.table(NodeRecord)


@pytest.mark.guest
def test_the_command_on_roce(capsys):
    command.main(["192.0.2.2", "--device", "rxe0", "--json"], standalone_mode=False)
    shown = json.loads(capsys.readouterr().out)
    assert (shown["sl_source"], shown["vl"], shown["mtu"]) == ("route", None, 4096)
    with SAClient("rxe0") as sa, pytest.raises(NoPath, match="no route to 203.0.113.9"):
        sa.path("203.0.113.9")


@without_rdma_cm
def test_without_rdma_cm_an_ethernet_path_says_that_nobody_chose_its_sl():
    with SoftFabric.create() as fabric, fabric.activated(), SAClient("soft0") as sa:
        path = sa.path("192.0.2.2")
        assert (path.sl_source, path.mtu, str(path.sgid.ip)) == ("default", 4096, "192.0.2.1")
        assert sa.path("localhost").dgid == ibpy.Gid("127.0.0.1")
        with pytest.raises(ibpy.NotSupported, match="finding LID 14 needs the SA"):
            sa.path(14)


@pytest.fixture
def closed_umad(monkeypatch):
    """An InfiniBand port whose umad device is root's alone."""

    def refuse(_):
        raise ibpy.VerbsError(errno.EACCES, f"permission denied; {UDEV_FIX}")

    monkeypatch.setattr(_client, "find", lambda _: SimpleNamespace(name="soft0:1", is_infiniband=1))
    monkeypatch.setattr(_client.mad, "open", refuse)
    with SoftFabric.create([PortSpec(guid=0x21, lid=12)]) as fabric, fabric.activated():
        yield


@pytest.mark.usefixtures("closed_umad")
@without_rdma_cm
def test_without_umad_or_rdma_cm_the_error_gives_the_udev_rule():
    with pytest.raises(ibpy.VerbsError, match='KERNEL=="umad'):
        SAClient("soft0")


@pytest.mark.usefixtures("closed_umad")
def test_without_umad_rdma_cm_gives_the_path(monkeypatch):
    async def resolve_route(request, _deadline):
        return ibpy.Path(dgid=request.dgid, dlid=14, sl=request.service_id, sl_source="route")

    monkeypatch.setattr(_rdmacm, "is_available", lambda _: True)
    monkeypatch.setattr(_rdmacm, "resolve_route", resolve_route)
    with SAClient("soft0") as sa:
        path = sa.path(NODE3.guid, service_id=6)
        assert (path.dgid, path.sl, path.sl_source, sa.has_sa) == (NODE3, 6, "route", False)
        with pytest.raises(ibpy.VerbsError, match="finding 'node3' needs the SA.*udevadm"):
            sa.path("node3")


def test_a_thread_that_outlives_the_main_one_gets_paths_and_connections():
    done = run_script("""if True:
        import threading, ibpy.cm, ibpy.sa
        def late():
            threading.main_thread().join()
            sa = ibpy.sa.SAClient("soft0")
            with sa, ibpy.cm.listen("127.0.0.1:0", device="soft0") as l:
                conn = ibpy.cm.connect(("localhost", l.address[1]), device="soft1", timeout=60)
                print(sa.path("192.0.2.2").dgid, conn.qp.state)
        threading.Thread(target=late).start()
    """)
    assert (done.stdout, done.stderr) == ("::ffff:192.0.2.2 RTS\n", "")


def test_a_look_up_behind_slow_ones_keeps_its_timeout(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: release.wait(60) and [])
    with ibpy.open("soft0") as device, SAClient(device) as sa:
        slow = [sa.submit_path(f"host{n}", timeout=60) for n in range(40)]
        try:
            with pytest.raises(ibpy.Timeout, match="busy with other look-ups"):
                sa.path(device.port.gids()[0].gid, timeout=0.05)
            assert not any(future.done() for future in slow)
        finally:
            release.set()
            concurrent.futures.wait(slow)
