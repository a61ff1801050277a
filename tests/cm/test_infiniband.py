"""Both providers under a real OpenSM, whose policy is in ibpy/lab/ibsim/data.

Run as a program, this file is the two hosts.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys

import pytest

import ibpy
import ibpy.cm
import ibpy.sa
from ibpy._rdmacm import route
from ibpy._runtime import deadline_after, run_blocking
from ibpy.verbs._internal import PathRequest

CASES = {
    "plain": (7471, {}),
    "service": (5000, {}),
    "bulk": (6000, {}),
    "class": (7471, {"traffic_class": 8}),
    "partition": (7471, {"pkey": 0x8010}),
    "override": (5000, {"sl": 7}),
}
SIZE = 1 << 16
NODE2 = "192.0.2.3"
BULK = {"service_id": 0x01060000 + 6000}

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
        "provider": conn.provider,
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
    return results


def call_while_opensm_is_stopped():
    opensm = int(os.environ["IBPY_IBSIM_SM_PID"])
    os.kill(opensm, signal.SIGSTOP)
    try:
        ibpy.cm.connect((NODE2, 7471), provider="rdmacm", timeout=0.3)
    except TimeoutError as error:
        return str(error)
    finally:
        os.kill(opensm, signal.SIGCONT)


def paths_by_gid():
    """From rdma_cm, as for a user who may not open the umad device, and from the SA itself."""
    with ibpy.open() as device, ibpy.sa.SAClient() as sa:
        for name, options in ("storage", {}), ("node2", {"pkey": 0x8010}), ("node1", BULK):
            direct = sa.path(name, **options)
            request = PathRequest(device.port, direct.sgid, direct.dgid, **options)
            routed = run_blocking(route.resolve_route(request, deadline_after(60)))
            yield [(p.sl, p.dlid, p.mtu, p.rate_gbps, p.pkey) for p in (routed, direct)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    lab = sys.executable, "-m", "ibpy", "lab", "run", "--on", "ibsim", "--host", "node3", "--"
    folder = tmp_path_factory.mktemp("ibsim")
    return json.loads(subprocess.check_output([*lab, sys.executable, __file__], cwd=folder))


@pytest.mark.parametrize(("provider", "source"), [("socket", "sa"), ("rdmacm", "route")])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("plain", {"sl": 0, "timeout": 19, "pkey": 0xFFFF}),
        ("service", {"sl": 1}),
        ("bulk", {"sl": 6, "mtu": 1024, "rate": 10, "timeout": 17}),
        ("class", {"sl": 2}),
        # An IP address is in the default partition, so rdma_cm cannot serve.
        ("partition", {"provider": "socket", "source": "sa", "sl": 3, "pkey": 0x8010}),
    ],
)
def test_the_sas_path_is_applied_at_both_ends(results, provider, source, case, expected):
    client, server = results[provider][case]
    assert client == server
    assert client.items() >= ({"provider": provider, "source": source} | expected).items()


@pytest.mark.parametrize(("provider", "listeners_sl"), [("socket", 7), ("rdmacm", 1)])
def test_only_the_socket_carries_an_override_to_the_listener(results, provider, listeners_sl):
    client, server = results[provider]["override"]
    assert (client["source"], client["sl"], server["sl"]) == ("override", 7, listeners_sl)


@pytest.mark.parametrize("provider", ["socket", "rdmacm"])
def test_no_path_is_unreachable(results, provider):
    assert "no path" in results[provider]["no path"]


def test_a_connect_keeps_its_timeout_while_opensm_is_stopped(results):
    assert "timed out after 0.3 s while resolving the route" in results["stopped"]


def test_rdma_cm_gives_the_sas_path_to_a_gid(results):
    routed, direct = zip(*results["paths"], strict=True)
    assert routed == direct
    assert [sl for sl, *_ in routed] == [5, 3, 6]


if __name__ == "__main__":
    if sys.argv[1:]:
        serve(sys.argv[1])
    else:  # the policy fixes the ports, so runs keep apart by their loopback address
        found = {
            "socket": call(f"127.{random.randint(1, 254)}.{random.randint(1, 254)}.1"),
            "rdmacm": call(NODE2),
            "paths": list(paths_by_gid()),
            "stopped": call_while_opensm_is_stopped(),
        }
        print(json.dumps(found))
