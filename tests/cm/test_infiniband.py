"""The socket provider under a real OpenSM, whose policy is in ibpy/lab/ibsim/data.

Run as a program, this file is the two hosts.
"""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

import ibpy
import ibpy.cm

CASES = {
    "plain": (7471, {}),
    "service": (5000, {}),
    "bulk": (6000, {}),
    "class": (7471, {"traffic_class": 8}),
    "partition": (7471, {"pkey": 0x8010}),
    "override": (5000, {"sl": 7}),
}
SIZE = 1 << 16

pytestmark = pytest.mark.skipif(
    not shutil.which("opensm", path=f"{os.defpath}:/usr/sbin") or not shutil.which("ibsim"),
    reason="needs opensm and ibsim",
)


def setup_end(conn):
    conn.qp.post_recv(conn.pd.alloc(SIZE))


def exercise(conn):
    """Moves data each way, and reports what the device holds."""
    conn.qp.post_send(conn.pd.alloc(SIZE))
    conn.send_cq.wait(2, 60)
    held = conn.qp.query()
    return {
        "source": conn.path.sl_source,
        "sl": held.sl,
        "mtu": held.path_mtu,
        "rate": conn.path.rate_gbps,
        "timeout": held.timeout,
        "pkey": conn.device.port.pkeys()[held.pkey_index],
    }


def serve(host):
    listeners = {port: ibpy.cm.listen((host, port), setup=setup_end) for port in (7471, 5000, 6000)}
    print(flush=True)
    for port, _ in CASES.values():
        with listeners[port].accept(60) as conn:
            print(json.dumps(exercise(conn)), flush=True)
            conn.wait_disconnect(60)
    sys.stdin.read()


def call(host):
    command, results = [sys.executable, __file__, host], {}
    with subprocess.Popen(
        command, stdin=-1, stdout=-1, env=os.environ | {"SIM_HOST": "node2"}
    ) as server:
        server.stdout.readline()
        for name, (port, options) in CASES.items():
            with ibpy.cm.connect((host, port), setup=setup_end, timeout=60, **options) as conn:
                results[name] = exercise(conn), json.loads(server.stdout.readline())
        try:  # node2 is a limited member too, and two of those have no path
            ibpy.cm.connect((host, 7471), pkey=0x0020, timeout=60)
        except ibpy.cm.Unreachable as error:
            results["no path"] = str(error)
    print(json.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    lab = sys.executable, "-m", "ibpy", "lab", "run", "--on", "ibsim", "--host", "node3", "--"
    folder = tmp_path_factory.mktemp("ibsim")
    return json.loads(subprocess.check_output([*lab, sys.executable, __file__], cwd=folder))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("plain", {"source": "sa", "sl": 0, "timeout": 19, "pkey": 0xFFFF}),
        ("service", {"source": "sa", "sl": 1}),
        ("bulk", {"source": "sa", "sl": 6, "mtu": 1024, "rate": 10, "timeout": 17}),
        ("class", {"source": "sa", "sl": 2}),
        ("partition", {"source": "sa", "sl": 3, "pkey": 0x8010}),
        ("override", {"source": "override", "sl": 7}),
    ],
)
def test_the_sas_path_is_applied_at_both_ends(results, case, expected):
    client, server = results[case]
    assert client == server
    assert {name: client[name] for name in expected} == expected


def test_no_path_is_unreachable(results):
    assert "no path" in results["no path"]


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:  # the policy fixes the ports, so runs keep apart by their loopback address
        call(f"127.{random.randint(1, 254)}.{random.randint(1, 254)}.1")
