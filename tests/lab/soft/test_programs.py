"""Programs that we did not write, unmodified, each between two processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy.lab
from tests.lab.soft.support import PATIENCE, free_port, need, running
from tests.waiting import eventually

SYSTEM_PYTHON = "/usr/bin/python3"
PINGPONG = ["-g", "1", "-n", "50"]
PERFTEST = ["--CPU-freq", "-n", "50"]

# In namespaces of its own: two forwarders, and a ping from the one's network to the other's.
FORWARD = """
set -e
trap 'kill $left $right' EXIT
"$0" soft0 1 ib0 a b & left=$!
unshare --net "$0" soft1 1 ib1 b a & right=$!
until [ -s a ] && [ -s b ]; do sleep 0.05; done
ip address add 203.0.113.1/24 dev ib0
ip link set ib0 mtu 2044 up
nsenter --net -t $right sh -c 'ip address add 203.0.113.2/24 dev ib1; ip link set ib1 mtu 2044 up'
ping -c 3 -i 0.2 -w 30 -s 2000 203.0.113.2
"""


@pytest.fixture
def env(fabric):
    return os.environ | fabric.environment()


def output_of(*command, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "timeout": 4 * PATIENCE} | options
    return subprocess.run(command, check=True, **options).stdout


def is_listening(port):
    tables = "".join(path.read_text() for path in Path("/proc/net").glob("tcp*"))
    return re.search(rf":{port:04X} 0+:0000 0A", tables)


def test_ibv_devinfo(env):
    text = " ".join(output_of(need("ibv_devinfo"), "-v", env=env).split())
    assert re.findall(r"hca_id: (\w+)", text) == ["soft0", "soft1"]
    assert text.count("PORT_ACTIVE (4)") == 2
    assert "GID[ 1]: ::ffff:192.0.2.2, RoCE v2" in text


@pytest.mark.parametrize(
    ("program", "options", "result"),
    [
        ("ibv_rc_pingpong", [*PINGPONG, "--events", "-c"], "50 iters in"),
        ("ibv_rc_pingpong", [*PINGPONG, "--new_send", "--ts"], "50 iters in"),
        ("ibv_uc_pingpong", [*PINGPONG, "--events"], "50 iters in"),
        ("ibv_ud_pingpong", [*PINGPONG, "--events", "-c"], "50 iters in"),
        ("ibv_srq_pingpong", [*PINGPONG, "--events", "-c"], "50 iters in"),
        ("ib_send_bw", PERFTEST, r"65536 +50 "),
        ("ib_write_bw", [*PERFTEST, "-s", "1048576"], r"1048576 +50 "),
        ("ib_read_lat", PERFTEST, r"2 +50 "),
    ],
    ids=lambda value: value if str(value).startswith("ib") else "",
)
def test_client_and_server(fabric, env, program, options, result):
    port = free_port()
    command = [need(program), *options, "-p", str(port)]
    with running(*command, "-d", "soft0", env=env) as server:
        eventually(lambda: is_listening(port))
        assert re.search(result, output_of(*command, "-d", "soft1", "127.0.0.1", env=env))
        assert server.wait(PATIENCE) == 0
    assert fabric.port("soft0").counters()["rx_packets"] >= 50


def test_pyverbs(env):
    if subprocess.run([need(SYSTEM_PYTHON), "-c", "import pyverbs"]).returncode:
        pytest.skip("python3-pyverbs is not installed")
    command = SYSTEM_PYTHON, Path(__file__).with_name("pyverbs_peer.py")
    options = {"env": env, "stdin": subprocess.PIPE}
    with running(*command, "soft0", **options) as a, running(*command, "soft1", **options) as b:
        for _ in "address", "ready":
            for line, peer in (a.stdout.readline(), b), (b.stdout.readline(), a):
                print(line, end="", file=peer.stdin, flush=True)
        assert (a.stdout.read(), b.stdout.read()) == ("[0, 0] soft1\n", "[0, 0] soft0\n")


def test_a_forwarder_in_c_carries_ping_between_namespaces(env, shared_file, tmp_path):
    isolated = [need("unshare"), "--user", "--map-root-user", "--net"]
    if subprocess.run([*isolated, need("ip"), "tuntap", "add", "mode", "tun"]).returncode:
        pytest.skip("a user namespace with a TUN device cannot be made here")
    program = tmp_path / "forward"
    output_of(need("cc"), shared_file("yardsticks/forward.c"), "-o", program, "-libverbs")
    env["PATH"] += ":/usr/sbin:/sbin"
    assert "3 received" in output_of(*isolated, "sh", "-c", FORWARD, program, env=env, cwd=tmp_path)


def test_in_a_lab_ibpy_lists_the_devices_and_loads_the_library_once(tmp_path):
    script = """
import ibpy, re
from ibpy.lab.faults import Faults
with ibpy.open() as device, Faults():
    print(device.name, *(info.name for info in ibpy.devices()))
    print(*re.findall(r"r-xp .*/(libibverbs.*|libibpy.*)", open("/proc/self/maps").read()))
"""
    with (tmp_path / "out").open("w") as out:
        lab = ibpy.lab.fabric("soft", devices=3)
        assert lab.run([sys.executable, "-c", script], stdout=out) == 0
    assert (tmp_path / "out").read_text() == "soft0 soft0 soft1 soft2\nlibibpy-soft.so\n"
