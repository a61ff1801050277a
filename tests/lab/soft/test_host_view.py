"""/dev, /sys, interfaces and IP addresses, as a program in a lab finds them."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy
from ibpy.lab.faults import Faults
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.lab.soft._environment import without_fabric
from tests.lab.soft.support import event_types, need, open_ends, python

PORT = "/sys/class/infiniband/soft1/ports/1"

# A machine whose own network is 192.0.2.0/24. It leads nowhere, and `gateway` sees what is sent.
MACHINE = """
set -e
ip link set lo up
ip link add eth0 type veth peer name gateway
ip address add 192.0.2.2/24 dev eth0
ip link set eth0 up
ip link set gateway up
ip route add default via 192.0.2.1
exec "$@"
"""


def shell(fabric, script, **variables):
    env = os.environ | fabric.environment() | variables
    env["PATH"] += ":/usr/sbin:/sbin"
    result = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.splitlines()


@pytest.fixture
def on_a_machine():
    """Runs a script in a lab there, and gives the lines that it printed."""
    machine = [need("unshare"), "--user", "--map-root-user", "--net", "sh", "-c", MACHINE, "sh"]
    env = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    if subprocess.run([*machine, "true"], env=env, capture_output=True).returncode:
        pytest.skip("a network namespace with a veth pair cannot be made here")

    def run(script):
        lab = sys.executable, "-m", "ibpy", "lab", "run", "--on", "soft", "--"
        command = [*machine, *lab, sys.executable, "-uc", script]
        return subprocess.check_output(command, env=env, text=True, timeout=120).splitlines()

    return run


def test_sysfs_follows_the_port(fabric):
    script = f"cd {PORT}; cat state gids/1 pkeys/*; cat {PORT}/gid_attrs/types/1"
    before = ["4: ACTIVE", "0000:0000:0000:0000:0000:ffff:c000:0202", "0xffff", "RoCE v2"]
    assert shell(fabric, script) == before
    with Faults("soft1") as faults:
        faults.port_down()
        faults.change_gid("192.0.2.9")
        faults.change_pkeys([0xFFFF, 0x8010])
        assert shell(fabric, script) == [
            "1: DOWN", "0000:0000:0000:0000:0000:ffff:c000:0209", "0xffff", "0x8010", "RoCE v2",
        ]  # fmt: skip
    assert shell(fabric, script) == before


def test_sysfs_counts_the_traffic(fabric, ud):
    a, b = ud
    b.expect(2)
    a.send(1, 2, 3)
    files = "counters/port_rcv_packets counters/port_rcv_data hw_counters/dropped_no_receive"
    assert shell(fabric, f"cd {PORT}; cat {files}") == ["3", "3", "1"]


def test_ibstat_reads_an_infiniband_port(subnet):
    lines = {line.strip() for line in shell(subnet, f"{need('ibstat')} soft1 1")}
    assert lines >= {
        "State: Active", "Base lid: 13", "SM lid: 1", "Rate: 40", "Link layer: InfiniBand",
        "Port GUID: 0x0000000000000031",
    }  # fmt: skip


def test_ibpy_does_not_take_such_a_port_for_one_with_umad(subnet):
    [said] = shell(subnet, f"{sys.executable} -c 'import ibpy.mad; ibpy.mad.open()' 2>&1 | tail -1")
    assert "`ibpy lab run --on ibsim` simulates a subnet" in said


def test_each_simulated_host_sees_its_own_port_and_address():
    ports = [PortSpec(host="a", guid=1, lid=5), PortSpec(host="b", guid=2, lid=6)]
    script = f"cat /sys/class/infiniband/*/ports/1/lid; {need('ip')} -j address show softib0"
    with SoftFabric.create(ports) as fabric:
        for host, lid, address in ("a", "0x5", "192.0.2.1"), ("b", "0x6", "192.0.2.2"):
            found, shown = shell(fabric, script, SIM_HOST=host)
            [interface] = json.loads(shown)
            assert (found, interface["link_type"]) == (lid, "infiniband")
            assert [entry["local"] for entry in interface["addr_info"]] == [address]


def test_a_removed_device_is_gone_everywhere_until_it_is_added(fabric, rc):
    script = """
    echo /sys/class/infiniband/* /dev/infiniband/uverbs*
    ibv_devices | grep -o 'soft.' | xargs
    test -d /sys/class/net/softeth0 || echo no interface
    """
    need("ibv_devices")
    everything = shell(fabric, script)
    a, b = rc
    a.expect(1)
    events = a.device.events()
    with Faults("soft0") as faults:
        faults.remove_device()
        assert event_types(events) == ["DEVICE_FATAL"]
        assert [wc.status for wc in a.receives.poll()] == [ibpy.Status.WR_FLUSH_ERR]
        assert b.send(1) == [ibpy.Status.RETRY_EXC_ERR]
        assert shell(fabric, script) == [
            "/sys/class/infiniband/soft1 /dev/infiniband/uverbs1", "soft1", "no interface",
        ]  # fmt: skip
        with pytest.raises(ibpy.NoDevice, match="soft1"):
            ibpy.open("soft0")

        faults.add_device()
        assert shell(fabric, script) == everything
        with pytest.raises(ibpy.VerbsError):
            a.device.alloc_pd()
        with open_ends("RC") as (a, b):
            b.expect()
            assert a.send(1) == [ibpy.Status.SUCCESS]


def test_nothing_for_the_fabrics_network_leaves_the_machine(on_a_machine):
    script = """
import errno, socket, time
wire = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, socket.htons(3))
wire.bind(("gateway", 3))
def left():
    time.sleep(0.05)
    try:
        while wire.recvfrom(99)[1][1] not in (0x0800, 0x0806):
            pass
    except BlockingIOError:
        return False
    return True
for host in "192.0.2.1", "192.0.2.77", "::ffff:192.0.2.1", "::ffff:192.0.2.77":
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    print(errno.errorcode[socket.socket(family).connect_ex((host, 9))], end=" ")
    try:
        print(socket.socket(family, socket.SOCK_DGRAM).sendto(b"x", (host, 9)))
    except OSError as error:
        print(errno.errorcode[error.errno])
print(left())
socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("203.0.113.1", 9))
print(left())
"""
    outcomes = ["ECONNREFUSED 1", "EHOSTUNREACH EHOSTUNREACH"]
    assert on_a_machine(script) == [*outcomes, *outcomes, "False", "True"]


def test_a_server_on_any_address_answers_from_the_one_that_was_called(on_a_machine):
    script = """
import socket
for family, host in (socket.AF_INET, "192.0.2.1"), (socket.AF_INET6, "::ffff:192.0.2.2"):
    server, client = (socket.socket(family, socket.SOCK_DGRAM) for _ in range(2))
    server.bind(("", 0))
    client.connect((host, server.getsockname()[1]))
    client.send(b"?")
    server.sendto(b"!", server.recvfrom(1)[1])
    print(client.recvfrom(1)[1][0])
address = socket.getaddrinfo("fe80::2ba:55ff:fe00:2%softeth1", 7471)[0][4]
server = socket.create_server(address, family=socket.AF_INET6)
client = socket.socket(socket.AF_INET6)
client.connect(address)
print(server.accept()[1][0], client.getpeername() == address)
"""
    assert on_a_machine(script) == ["192.0.2.1", "::ffff:192.0.2.2", "fe80::2ba:55ff:fe00:2 True"]


@pytest.mark.parametrize("own_namespace", [True, False])
def test_an_interface_that_the_lab_makes_keeps_its_addresses(on_a_machine, own_namespace):
    script = f"""
import ctypes, os, socket
assert not {own_namespace} or not ctypes.CDLL(None).unshare(0x40000000)
assert not os.system("ip link add own type veth; ip address add 192.0.2.1/24 dev own")
server = socket.create_server(("192.0.2.1", 7471))
os.system("ss -Hltn")
"""
    [listening] = on_a_machine(script)
    assert "192.0.2.1:7471" in listening


@pytest.mark.parametrize(
    ("own_namespace", "route", "sources"),
    [
        (True, "192.0.2.0/25", "203.0.113.1 203.0.113.1"),
        (False, "192.0.2.0/25", "203.0.113.1 203.0.113.1"),
        (True, "default", "192.0.2.1 203.0.113.1"),
        (False, "198.51.100.0/24", "192.0.2.1 EHOSTUNREACH"),
    ],
)
def test_a_route_that_the_lab_adds_is_followed(on_a_machine, own_namespace, route, sources):
    script = f"""
import ctypes, errno, os, socket
assert not {own_namespace} or not ctypes.CDLL(None).unshare(0x40000000)
assert not os.system('''set -e; ip link set lo up; ip link add own up type veth
    ip address add 203.0.113.1/24 dev own; ip route add {route} via 203.0.113.2''')
def source(host):
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        return errno.errorcode.get(probe.connect_ex((host, 9))) or probe.getsockname()[0]
print(source("192.0.2.1"), source("192.0.2.77"))
"""
    assert on_a_machine(script) == [sources]


def test_a_new_namespace_lists_none_of_the_fabrics_interfaces(on_a_machine):
    script = """
import ctypes, os, socket
for _ in range(2):
    names = [name for _, name in socket.if_nameindex()] + os.listdir("/sys/class/net")
    print(names.count("softeth0"))
    assert not ctypes.CDLL(None).unshare(0x40000000)
"""
    assert on_a_machine(script) == ["2", "0"]


def test_two_fabrics_can_listen_on_one_address_and_port():
    script = """
import socket, sys
server = socket.create_server(("192.0.2.2", int(sys.argv[1])))
print(server.getsockname()[1])
server.accept()[0].send(sys.argv[2].encode())
"""
    with (
        SoftFabric.create() as one,
        SoftFabric.create() as two,
        python(script, "0", "one", env=os.environ | one.environment()) as first,
    ):
        port = first.stdout.readline()
        with python(script, port, "two", env=os.environ | two.environment()) as second:
            assert second.stdout.readline() == port
            for fabric, name in (one, b"one"), (two, b"two"):
                address = fabric.port("soft1")._loopback_address, int(port)
                with socket.create_connection(address) as client:
                    assert client.recv(3) == name


def test_the_command_keeps_its_loopback_and_its_namespaces(fabric):
    with socket.create_server(("127.0.0.1", 0)) as database:
        connect = f"import socket; socket.create_connection({database.getsockname()})"
        script = f'{sys.executable} -c "{connect}"; cd /proc/self/ns; readlink net user mnt'
        assert shell(fabric, script.replace("/self/", "/$$/")) == [
            str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "user", "mnt")
        ]
        assert database.accept()[1][0] == "127.0.0.1"


@pytest.mark.parametrize("options", [{}, {"ASAN_OPTIONS": "detect_leaks=0"}], ids=str)
def test_a_program_built_with_asan_starts(fabric, tmp_path, options):
    program = tmp_path / "program"
    compiler = need("gcc"), "-fsanitize=address", "-xc", "-", "-o", program
    subprocess.run(compiler, input=b"int main(void) { return 0; }", check=True)
    if subprocess.run(program).returncode:
        pytest.skip("AddressSanitizer does not work here")
    assert shell(fabric, str(program), **options) == []


def test_one_fabrics_variables_replace_anothers_and_can_be_taken_away(monkeypatch):
    own = {"LD_PRELOAD": "a.so b.so", "LD_LIBRARY_PATH": "/opt/lib"}
    monkeypatch.setattr(os, "environ", dict(own))
    with SoftFabric.create() as outer, SoftFabric.create() as inner:
        alone = inner.environment()
        os.environ.update(outer.environment())
        assert inner.environment() == alone
    assert without_fabric(alone) == own | {"IBPY_DEVICE": "soft0"}
