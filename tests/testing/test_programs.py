"""The plugin with programs in other languages, and with tests that run side by side."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import ibpy.cm
import ibpy.lab
from ibpy.lab._iproute import batch
from ibpy.testing._postmortem import capture_name
from tests.lab.soft.support import need
from tests.waiting import eventually

SOFT = "--rdma-device=soft0"
ECHO = """
import sys, ibpy
device = ibpy.open("soft1")
pd, cq = device.alloc_pd(), device.create_cq(512)
qp = pd.create_qp(ibpy.QPType.UD, send_cq=cq, recv_cq=cq)
inbox = pd.alloc(64)
qp.post_recv(inbox)
open("endpoint.new", "wb").write(qp.endpoint.pack())
__import__("os").rename("endpoint.new", "endpoint")
qp.post_send(b"pong", to=qp.sender_of(cq.wait(1, 60)[0], inbox))
cq.wait(1, 60)
"""


def fields(pcap, field):
    return subprocess.check_output([need("tshark"), "-r", pcap, "-Tfields", "-e", field], text=True)


def test_a_child_sees_the_tests_device(rdma_device):
    assert rdma_device.name in subprocess.check_output([need("ibv_devices")], text=True)


def test_the_hosts_reach_each_other_from_this_process_too(rdma_device, rdma_hosts):
    a, b = rdma_hosts
    assert a.device == rdma_device.name
    with (
        ibpy.cm.listen((b.address, 0), device=b.device) as listener,
        ibpy.cm.connect((b.address, listener.address[1]), device=a.device) as client,
        listener.accept(60) as server,
    ):
        assert (client.device.name, server.device.name) == (a.device, b.device)


def test_a_socket_of_the_test_reaches_a_childs(rdma_hosts):
    _, b = rdma_hosts
    script = f"""import socket
server = socket.create_server(("{b.address}", 0))
print(server.getsockname()[1], flush=True)
server.accept()[0].send(b"!")"""
    with subprocess.Popen([sys.executable, "-Sc", script], stdout=subprocess.PIPE) as child:
        try:
            address = b.address, int(child.stdout.readline())
            with socket.create_connection(address, 60) as connection:
                assert connection.recv(1) == b"!"
        finally:
            child.kill()


@pytest.mark.parametrize("on", [None, "soft"])
def test_the_given_example_passes_under_xdist(run, shared_file, on):
    source = shared_file("faults/plugin/test_children.py").read_text()
    run(source, SOFT, "-n2", on=on).assert_outcomes(passed=3)


def test_in_a_lab_a_test_with_faults_runs_alone_and_the_others_together(run, pytester):
    source = """
        import pathlib, subprocess, time, pytest
        @pytest.mark.parametrize("own", "ab")
        def test_together(rdma_device, own):
            pathlib.Path(own).touch()
            while not (pathlib.Path("a").exists() and pathlib.Path("b").exists()):
                time.sleep(0.01)
        @pytest.mark.parametrize("turn", range(6))
        def test_in_turns(request, rdma_device, turn):
            if turn % 3 == 0:
                request.getfixturevalue("faults").port_down()
            for _ in range(10):
                assert (rdma_device.port.state.name == "DOWN") == (turn % 3 == 0)
                time.sleep(0.01)
    """
    options = "-n2", "--dist=loadgroup", "--timeout=60"  # which deals the tests out one by one
    run(source, *options, on="soft").assert_outcomes(passed=8)


def test_what_a_child_breaks_is_mended_but_not_a_wider_fixtures_fault(run):
    source = """
        import os, subprocess, sys, pytest
        from ibpy.lab.faults import Faults
        def test_breaks(rdma_device):
            faults = "--down --drop=1 --fail-registrations=9 --pkey=0x8001 --fail-device".split()
            subprocess.run([sys.executable, "-m", "ibpy", "soft", "fault", *faults], check=True)
        def test_is_whole(ud_pair):
            a, b = ud_pair
            b.qp.post_recv(b.pd.alloc(64))
            a.qp.post_send(b"", to=b.endpoint)
            b.recv_cq.wait(1, 30)
            assert a.device.port.pkeys()[0] == 0xFFFF
        def test_unrelated(): assert "libibpy" not in os.environ.get("LD_PRELOAD", "")
        @pytest.fixture(scope="module")
        def down(rdma_device_name):
            with Faults(rdma_device_name) as faults:
                faults.port_down()
                yield
        @pytest.mark.parametrize("turn", range(2))
        def test_stays_down(down, rdma_device, turn): assert rdma_device.port.state.name == "DOWN"
    """
    run(source, SOFT).assert_outcomes(passed=5)


def test_a_labs_capture_and_a_server_beside_pytest_see_the_tests(pytester):
    pytester.makepyfile(
        echo=ECHO,
        test_it="""
        import ibpy
        def test_it(ud_pair, faults):
            a = ud_pair.a
            a.qp.post_recv(a.pd.alloc(64))
            a.qp.post_send(b"ping", to=ibpy.Endpoint.unpack(open("endpoint", "rb").read()))
            a.recv_cq.wait(1, 30)
            assert False
        """,
    )
    with ibpy.lab.fabric("soft", capture=Path("all.pcap")).up() as variables:
        env = os.environ | variables
        with subprocess.Popen([sys.executable, "echo.py"], env=env) as server:
            eventually(Path("endpoint").exists)
            command = [sys.executable, "-m", "pytest", "-n1", "--rdma-captures=own"]
            assert subprocess.run(command, env=env).returncode == pytest.ExitCode.TESTS_FAILED
        assert server.returncode == 0
    for pcap in "all.pcap", "own/test_it.test_it-soft0.pcap":
        assert fields(pcap, "ip.src").split() == ["192.0.2.1", "192.0.2.2"]


def test_a_failure_shows_the_queue_pairs_of_children_and_leaves_only_its_own_packets(run, pytester):
    source = """
        import subprocess, pytest, time
        @pytest.fixture
        def ping_pong(rdma_hosts):
            a, b = rdma_hosts
            def run(*options):
                command = ["ibv_rc_pingpong", "-g1", *options]
                with subprocess.Popen([*command, "-d", b.device]) as server:
                    while True:
                        client = subprocess.run([*command, "-d", a.device, b.address], stderr=-1)
                        if b"Couldn't connect" not in client.stderr: break
                        time.sleep(0.01)
                    server.kill()
                return client.returncode
            return run
        def test_passes(ping_pong): assert ping_pong("-s77") == 0
        def test_fails(ping_pong, faults):
            faults.fail_completion("RETRY_EXC_ERR", after=3)
            assert ping_pong("-s100") == 0
        @pytest.fixture
        def breaks_late(rdma_device):
            yield
            assert False
        def test_teardown(breaks_late): pass
    """
    need("ibv_rc_pingpong")
    result = run(source, SOFT)
    result.assert_outcomes(passed=2, failed=1, errors=1)
    for line in (
        "ibv_rc_pingpong (pid *, ended): RC QP 0x* on soft0: ERR, *, first error RETRY_EXC_ERR",
        "ibv_rc_pingpong (pid *, ended): RC QP 0x* on soft1: RTS, peer QP 0x*",
        "packets: * in */rdma-captures/test_it.test_fails-soft0.pcap",
        "packets: 0 in */rdma-captures/test_it.test_teardown-soft0.pcap",
    ):
        result.stdout.fnmatch_lines([line])
    # A client that came before its server is listed too, with a QP that never had a peer.
    assert str(result.stdout).count(", peer QP ") == 2
    assert len(list(pytester.path.glob("rdma-captures/*"))) == 2
    lengths = fields("rdma-captures/test_it.test_fails-soft0.pcap", "udp.length").split()
    assert set(lengths) == {"124", "28"}  # a send of 100 bytes, and an acknowledgement


def test_the_summary_names_each_fault_that_touched_nothing(run):
    source = """
        import ibpy
        def exchange(pair, **to):
            pair.b.qp.post_recv(pair.b.pd.alloc(64))
            pair.a.qp.post_send(b"", **to)
            pair.a.send_cq.wait(1, 30, check=False)
        def test_rc(rc_pair, faults):
            faults.impair(drop=1)
            exchange(rc_pair)
        def test_luck(ud_pair, faults):
            faults.impair(drop=1e-9)
            exchange(ud_pair, to=ud_pair.b.endpoint)
        def test_elsewhere(rc_pair, faults):
            faults.on("soft1").impair(delay=1, reliable=True)
            faults.on("soft1").port_down()
            exchange(rc_pair)
        def test_too_late(rc_pair, faults):
            faults.fail_completion("RETRY_EXC_ERR", after=5)
            exchange(rc_pair)
        def test_works(ud_pair, faults):
            faults.impair(drop=1)
            exchange(ud_pair, to=ud_pair.b.endpoint)
            faults.fail_completion("LOC_LEN_ERR")
            exchange(ud_pair, to=ud_pair.b.endpoint)
    """
    result = run(source, SOFT, "-n1")
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(
        [
            "*test_rc*: impair(drop=1) on soft0 touched no packet: RC is spared * reliable=True",
            "*test_luck*: impair(drop=1e-09) on soft0 touched no packet: chance spared all 1 *",
            "*test_elsewhere*: impair(*) on soft1 touched no packet: the port sent nothing *",
            "*test_elsewhere*: port_down() on soft1 touched no packet: *",
            "*test_too_late*: the fault for a send on soft0 never fired: * number 6, and 1 came",
        ]
    )
    result.stdout.no_fnmatch_line("*test_works*")


def test_captures_get_distinct_harmless_names():
    nodeids = "t.py::a[x y]", "t.py::a[x;y]", "t.py::a[../../é]", "-t.py::a", f"t.py::{'a' * 999}"
    names = list(map(capture_name, nodeids))
    assert len(set(names)) == len(names)
    for name in names:
        assert name.isascii()
        assert name.translate(dict.fromkeys(b"._-")).isalnum()
        assert name[0].isalnum()
        assert len(name) < 200


@pytest.fixture
def spare_rxe_pair():
    """An rxe can be made again only if nobody has it open, and this process has the guest's."""
    batch("ip", "link add spare8 type veth peer name spare9")
    for n in 8, 9:
        batch("ip", f"address add 198.19.0.{n}/24 dev spare{n}", f"link set spare{n} up")
        batch("rdma", f"link add rxe{n} type rxe netdev spare{n}")
    yield "rxe8 rxe9"
    batch("rdma", "link delete rxe8", "link delete rxe9")
    batch("ip", "link del spare8")


@pytest.mark.guest
@pytest.mark.parametrize("kind", ["rxe", "siw"])
def test_a_failure_on_a_real_device_leaves_a_pcap_even_after_a_port_was_down(
    request, pytester, monkeypatch, kind
):
    pytester.syspathinsert(request.config.rootpath / "examples/c")
    pytester.makepyfile("""
        from test_server import ask, client, programs
        def test_down(rdma_hosts, faults): faults.port_down()
        def test_fails(client, faults): assert ask(client, "hello") == "something else"
    """)
    if kind == "rxe":
        monkeypatch.setenv("IBPY_LAB_DEVICES", request.getfixturevalue("spare_rxe_pair"))
        monkeypatch.delenv("IBPY_DEVICE")
    options = "-k", kind, "-p", "no:hypothesispytest", "--assert=plain", "--tb=short"
    result = pytester.runpytest_inprocess(*options)
    result.assert_outcomes(passed=1, failed=1)
    for program in "server", "client":
        result.stdout.fnmatch_lines([f"{program} (pid *): RC QP 0x* on {kind}*: RTS*"])
    (pcap,) = pytester.path.glob("rdma-captures/*test_fails*.pcap")
    assert 0 < pcap.read_bytes().find(b"hello") < pcap.read_bytes().find(b"HELLO")
