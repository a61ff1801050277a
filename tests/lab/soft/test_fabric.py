import os
import re
import stat
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import ibpy
from ibpy.lab import LabError
from ibpy.lab.soft import PortSpec, SoftFabric
from tests.lab.soft.support import End, event_types, need, open_ends, python
from tests.waiting import eventually

# Opens soft1, says where it is, and sleeps with receives posted.
SLEEPER = """
import ibpy, sys
from tests.lab.soft.support import End
end = End(ibpy.open("soft1"), "RC")
print(end.qp.endpoint.pack().hex())
end.qp.connect(ibpy.Endpoint.unpack(bytes.fromhex(sys.argv[1])))
end.expect()
print("ready")
sys.stdin.read()
"""

# Holds up every thread but the first, just before it makes a descriptor readable.
DAWDLE = """
#define _GNU_SOURCE
#include <stdint.h>
#include <unistd.h>
int eventfd_write(int fd, uint64_t count)
{
    if (gettid() != getpid())
        usleep(2000);
    return write(fd, &count, sizeof count) < 0 ? -1 : 0;
}
"""


def start_sleeper(stack, end, **options):
    root = Path(__file__).parents[3]
    ours = end.qp.endpoint.pack().hex()
    peer = stack.enter_context(python(SLEEPER, ours, stdin=subprocess.PIPE, cwd=root, **options))
    end.qp.connect(ibpy.Endpoint.unpack(bytes.fromhex(peer.stdout.readline())), ack_timeout=10)
    assert peer.stdout.readline() == "ready\n"
    return peer


def rings(fabric):
    return len(list(fabric.directory.glob("rings-*")))


def test_two_processes_of_a_user_meet_on_the_default_fabric(monkeypatch):
    monkeypatch.delenv("IBPY_SOFT_FABRIC", raising=False)
    with ExitStack() as stack:
        end = End(stack.enter_context(ibpy.open("soft0")), "RC")
        start_sleeper(stack, end)
        assert end.send(1) == [ibpy.Status.SUCCESS]


def test_fabrics_are_apart_and_a_process_can_be_on_two(ud):
    a, b = ud
    b.expect()
    with SoftFabric.create() as other, other.activated(), open_ends("UD") as (c, d):
        d.expect()
        c.send(1)
        a.send(2)
        assert (d.received(), b.received()) == ([1], [2])


def test_a_fabric_is_its_users_alone(fabric, ud, capfd):
    for path in fabric.directory.parent, fabric.directory, *fabric.directory.iterdir():
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    fabric.directory.chmod(0o750)
    with pytest.raises(LabError, match="mode 0700"):
        SoftFabric.attach()
    with pytest.raises(ibpy.NoDevice):
        ibpy.open("soft0")
    assert "mode 0700" in capfd.readouterr().err


def test_a_folder_that_is_no_fabric_is_refused_and_left_alone(tmp_path):
    folder = tmp_path / "default"
    folder.mkdir(0o700)
    with pytest.raises(LabError, match="no fabric there"):
        SoftFabric.attach(folder)
    (folder / "fabric").write_text("cotton")
    with pytest.raises(LabError, match="not made by this version"):
        SoftFabric.attach(folder)
    assert (folder / "fabric").read_text() == "cotton"


def test_killed_peers_leave_nothing_that_piles_up(fabric):
    def held():
        maps = Path("/proc/self/maps").read_text()
        return rings(fabric), maps.count(str(fabric.directory))

    with ibpy.open("soft0") as device:
        before, numbers = held(), set()
        for _ in range(3):
            end = End(device, "RC")
            with ExitStack() as stack:
                start_sleeper(stack, end)
                assert end.send(1) == [ibpy.Status.SUCCESS]
            assert end.send(2) == [ibpy.Status.RETRY_EXC_ERR]
            assert held() == before
            numbers.add(end.qp.query().dest_qp_num)
        assert len(numbers) == 3


def test_the_fabric_of_a_killed_maker_is_swept_away_and_a_live_one_is_not(fabric):
    script = "from ibpy.lab.soft import *; f = SoftFabric.create(); print(f.directory); input()"
    with python(script, stdin=subprocess.PIPE) as maker:
        directory = Path(maker.stdout.readline().strip())
        SoftFabric.create().close()
        assert directory.exists()
    SoftFabric.create().close()
    assert not directory.exists()
    assert fabric.directory.exists()


def test_closing_the_last_device_gives_everything_back(fabric):
    def held():
        return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task")]

    before = held()
    with open_ends("RC") as (a, b):
        b.expect()
        a.send(1)
    # /proc lists a thread for a moment after it has been joined.
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    assert rings(fabric) == 0


def test_an_idle_device_never_wakes(fabric):
    def wakeups(pid):
        files = Path(f"/proc/{pid}/task").glob("*/status")
        (engine,) = (text for file in files if "ibpy-soft" in (text := file.read_text()))
        return re.findall(r"ctxt_switches:\s+(\d+)", engine)

    def stays_asleep(pid):
        before = wakeups(pid)
        time.sleep(0.5)
        return wakeups(pid) == before

    with ExitStack() as stack:
        end = End(stack.enter_context(ibpy.open("soft0")), "RC")
        peer = start_sleeper(stack, end)
        end.send(*range(100))
        eventually(lambda: stays_asleep(peer.pid))


def test_counters_by_port_and_by_service_level(fabric):
    with open_ends("UD", sl=3) as (a, b):
        b.expect(2)
        a.send(1, 2, 3)
    sender, receiver = fabric.port("soft0"), fabric.port("soft1:1")
    assert sender.counters(sl=3) == {
        "tx_packets": 3,
        "tx_bytes": 12,
        "rx_packets": 0,
        "rx_bytes": 0,
    }
    assert not any(sender.counters(sl=0).values())
    counts = receiver.counters()
    assert (counts["rx_packets"], counts["completions"], counts["dropped_no_receive"]) == (3, 2, 1)


def test_polls_arms_and_events_are_counted(fabric, ud):
    a, b = ud
    b.expect()
    before = fabric.port("soft1").counters()
    b.received()
    b.receives.arm()
    a.send(1, 2)
    b.received()
    counts = fabric.port("soft1").counters()
    wanted = {"cq_polls": 2, "cq_empty_polls": 1, "cq_arms": 1, "cq_events": 1, "completions": 2}
    assert {name: counts[name] - before[name] for name in wanted} == wanted


def test_each_simulated_host_sees_its_own_port(monkeypatch):
    ports = [
        PortSpec(host=f"node{n}", guid=0x2C90300000020 + n, lid=10 + n, sm_lid=1, mtu=2048)
        for n in (1, 2)
    ]
    with SoftFabric.create(ports, default_host="node1") as fabric, fabric.activated():
        for host, number in ("", 1), ("node2", 2):
            monkeypatch.setenv("SIM_HOST", host)
            assert fabric.port("soft0") is fabric.port(f"node{number}")
            with ibpy.open("soft0") as device:
                info = device.port.query()
                assert (info.lid, info.sm_lid, info.active_mtu) == (10 + number, 1, 2048)
                assert str(device.port.select_gid().gid) == f"fe80::2:c903:0:2{number}"
            with pytest.raises(ibpy.NoDevice):
                ibpy.open("soft1")


def test_configure_raises_events_only_for_what_changed(subnet):
    with ibpy.open("soft0") as device:
        events = device.events()
        subnet.port("soft0").configure(lid=12, sm_lid=15, pkeys=["ffff", 0x8010], active=True)
        assert event_types(events) == ["SM_CHANGE"]
        assert device.port.query().sm_lid == 15


def test_an_event_is_there_once_its_change_is_made_even_if_the_devices_thread_dawdles(tmp_path):
    build = need("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "dawdle.so"
    subprocess.run(build, input=DAWDLE, text=True, check=True)
    script = """if True:
        import ibpy, ibpy.lab.soft
        with ibpy.open("soft0") as device, ibpy.lab.soft.SoftFabric.attach() as fabric:
            events, port, late = device.events(), fabric.port("soft0"), 0
            for lid in range(1, 2000):
                port.configure(lid=lid)
                late += events.poll() is None and bool(events.get(60))
        print(late)
    """
    with SoftFabric.create([PortSpec(guid=1)]) as fabric:
        preload = {"LD_PRELOAD": str(tmp_path / "dawdle.so")}
        with python(script, env=os.environ | fabric.environment() | preload) as process:
            assert process.stdout.read() == "0\n"


def test_infiniband_multicast_goes_by_mgid_and_mlid(subnet):
    with open_ends("UD") as (a, b):
        b.expect()
        b.qp.attach("ff12:401b:ffff::1", 0xC001)
        for number, (group, lid) in enumerate([(1, 0xC002), (2, 0xC001), (1, 0xC001)]):
            ah = a.pd.create_ah(ibpy.Path(dgid=f"ff12:401b:ffff::{group}", dlid=lid))
            a.send(number, to=ah.to(0xFFFFFF, b.qp.endpoint.qkey))
        assert b.received() == [2]


@pytest.mark.parametrize(
    ("ports", "message"),
    [
        (0, "number of devices"),
        (10**9, "number of devices"),
        ([], "number of ports"),
        ([PortSpec(guid=1, mtu=1500)], "mtu must be"),
        ([PortSpec(guid=1, host="x" * 64)], "under 64 bytes"),
        ([PortSpec(guid=1), PortSpec(guid=2, infiniband=False)], "all InfiniBand or all RoCE"),
    ],
)
def test_bad_ports_are_refused(ports, message):
    with pytest.raises(ibpy.InvalidArgument, match=message):
        SoftFabric.create(ports)


def test_a_closed_fabric_is_gone_and_says_so(fabric):
    port = fabric.port("soft0")
    fabric.close()
    assert not fabric.directory.exists()
    with pytest.raises(ibpy.ClosedError):
        port.counters()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_cannot_close_its_parents_fabric(fabric):
    if not (pid := os.fork()):
        try:
            fabric.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    assert fabric.directory.exists()
