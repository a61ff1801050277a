"""Making, refusing and removing interfaces, from Python and from the command line."""

import errno
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import ibpy
from ibpy.cli import main
from ibpy.ipoib import Interface, LinkError, Namespace, _status, read_status
from ibpy.ipoib._host import tun
from ibpy.ipoib._pair import linked_pair, node
from ibpy.ipoib._settings import parse_host_port
from tests.ipoib.traffic import daemon, ping
from tests.leaks import interrupt_everywhere, nothing_left_behind
from tests.processes import forked, run_script
from tests.waiting import eventually


@pytest.fixture
def namespace(soft_fabric):
    with Namespace() as made:
        yield made


def interfaces(namespace):
    return [name for _, name in namespace.call(socket.if_nameindex) if name != "lo"]


def footprint():
    gc.collect()
    return len(list(Path("/proc/self/fd").iterdir())), threading.active_count()


def cli(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["ipoib", *arguments])
    return exit.value.code or 0, *capsys.readouterr()


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("node2", "node2", 4755),
        (" 192.0.2.1:80 ", "192.0.2.1", 80),
        ("2001:db8::1", "2001:db8::1", 4755),
        ("[2001:db8::1]", "2001:db8::1", 4755),
        ("[fe80::1%eth0]:7", "fe80::1%eth0", 7),
    ],
)
def test_the_spellings_of_a_peer(text, host, port):
    assert parse_host_port(text) == (host, port) == parse_host_port(str(parse_host_port(text)))


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("ib0 --device soft9", 1, "soft9"),
        ("ib0 --address 203.0.113.300/24", 2, "like 203.0.113.1/24"),
        ("ib0 --address 203.0.113.1", 2, "prefix length"),
        ("ib0 --address 224.0.0.1/4", 2, "cannot be a host's address"),
        ("a-name-that-is-too-long", 2, "1 to 15"),
        ("ib%d", 2, "cannot name an interface"),
        ("lo", 1, "one of that name already"),
        ("ib0 --mtu 9000", 2, "--mode connected"),
        ("ib0 --mtu 70000 --mode connected", 2, "from 68 to 65520"),
        ("ib0 --pkey 0x8010", 1, "P_Key table holds 0xffff"),
        ("ib0 --sl 16", 2, "from 0 to 15"),
        ("ib0 --gid-index 9", 1, "no GID at index 9"),
        ("ib0 --mode datagram --peer 127.0.0.1", 2, "connected mode"),
        ("ib0 --peer 127.0.0.1:99999", 2, "from 1 to 65535"),
        ("ib0 --peer a/b", 2, "HOST[:PORT]"),
        ("ib0 --strategy fast", 2, "napi"),
        ("ib0 --netns nowhere", 1, "ip netns add nowhere"),
        ("ib0 --netns /dev/null", 1, "not a network namespace"),
        ("ib0 --capture /nowhere/x.pcap", 1, "cannot write the capture"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(namespace, capsys, arguments, status, words):
    name, *options = arguments.split()
    found, out, errors = cli(
        capsys, "up", name, "--device=soft0", "--netns", namespace.path, *options
    )
    assert (found, out, errors.count("\n")) == (status, "", 1)
    assert words in errors
    assert interfaces(namespace) == []


def test_no_tun(namespace, monkeypatch):
    monkeypatch.setattr(tun, "DEVICE", "/dev/net/absent")
    with pytest.raises(LinkError, match="modprobe tun"):
        Interface("ib0", device="soft0", netns=namespace)


def test_no_privilege(namespace):
    command = ["setpriv", "--bounding-set=-net_admin", sys.executable, "-m", "ibpy", "ipoib", "up"]
    result = namespace.run([*command, "ib0", "--device=soft0"], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "CAP_NET_ADMIN; run as root" in result.stderr


def test_a_port_that_is_taken(namespace):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(OSError) as raised:
        Interface("ib0", device="soft0", netns=namespace, listen=taken.getsockname())
    assert raised.value.errno == errno.EADDRINUSE
    assert interfaces(namespace) == []


@pytest.mark.guest
def test_siw_says_that_it_needs_connected_mode():
    with pytest.raises(ibpy.NotSupported, match="--mode connected"):
        Interface("ib0", device="siw0")


def test_an_exception_leaves_no_interface_and_a_device_of_the_callers_open(namespace):
    with ibpy.open("soft0") as device:
        with (
            pytest.raises(ZeroDivisionError),
            Interface("ib0", device=device, netns=namespace) as link,
        ):
            1 / (len(interfaces(namespace)) - 1)
        assert (interfaces(namespace), device._living_children(), device.closed) == ([], [], False)
    link.close()
    assert link.wait()
    assert link.stats()["restarts"] == 0
    with pytest.raises(ibpy.ClosedError):
        link.status()


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_links_come_and_go_without_leaking(soft_fabric, mode):
    def cycle():
        with linked_pair("soft0", "soft1", mode=mode) as (a, b):
            ping(a, b.address, "-s9000")

    cycle()
    before = footprint()
    for _ in range(5):
        cycle()
    eventually(lambda: all(now <= then for now, then in zip(footprint(), before, strict=True)))


def test_a_program_that_forgets_to_close_still_exits(namespace):
    script = "import ibpy.ipoib as i; link = i.Interface('ib0', device='soft0', mode='connected')"
    result = namespace.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr, interfaces(namespace)) == (0, b"", [])


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -9)]
)
def test_a_signal_leaves_no_interface(namespace, how, status):
    with daemon(namespace, 1, "--device=soft0") as up:
        found, errors = up.await_carrier().end(how)
    assert found == status
    assert "Traceback" not in errors
    eventually(lambda: interfaces(namespace) == [])


def test_a_failed_device_ends_the_program_with_the_cause(namespace, soft_faults):
    with daemon(namespace, 1, "--device=soft0") as up:
        up.await_carrier()
        soft_faults.fail_device()
        status, errors = up.end()
    assert status == 1
    assert errors.splitlines()[-1].startswith("ibpy: ib0 has stopped: soft0 has failed")
    assert interfaces(namespace) == []


def test_status_as_a_table_and_as_json(soft_fabric, capsys):
    with linked_pair("soft0", "soft1") as (a, b):
        theirs = b.interface.status()["link_address"]
        _, text, _ = cli(capsys, "status", "ib0", "--netns", a.namespace.path)
        _, document, _ = cli(capsys, "status", "ib0", "--netns", a.namespace.path, "--json")
        status, _, errors = cli(capsys, "status", "ib1", "--netns", a.namespace.path)
    assert text.startswith("ib0: up on soft0, datagram mode, MTU 4092, 203.0.113.1/24")
    assert [b.address, theirs, "reachable"] in map(str.split, text.splitlines())
    report = json.loads(document)
    assert report["paths"][0] == {
        "link_address": theirs, "sl": 0, "sl_source": "default", "mtu": 4096, "dlid": 0,
    }  # fmt: skip
    assert report["stats"]["tx_packets"] > 0
    assert (status, errors) == (1, "ibpy: ibpy runs no interface ib1 there\n")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_status_is_for_the_owner_only(soft_fabric):
    script = (
        "import os, socket, sys; from ibpy.ipoib import read_status; os.setuid(65534)\n"
        f"s = socket.socket(socket.AF_UNIX); s.connect({_status._address('ib0')!r})\n"
        "print(s.recv(99)); read_status('ib0')"
    )
    with node("soft0", 1) as a:
        result = a.namespace.run([sys.executable, "-c", script], capture_output=True, text=True)
        assert read_status("ib0", netns=a.namespace)["name"] == "ib0"
    assert result.stdout == "b''\n"
    assert "ib0 belongs to another user" in result.stderr


def test_a_namespace_runs_things_inside_and_can_be_named_by_its_path(privilege):
    def where():
        return Path("/proc/thread-self/ns/net").readlink()

    with Namespace() as first, Namespace(first.path) as again:
        assert first.call(where) == again.call(where) != where()
        listing = first.run(["ip", "-brief", "link"], stdout=subprocess.PIPE, text=True).stdout
        assert listing.split()[:2] == ["lo", "UNKNOWN"]
        with pytest.raises(ValueError, match="invalid literal"):
            first.call(int, "x")
    with pytest.raises(ibpy.ClosedError):
        first.call(where)


def test_a_capture_spares_the_old_file_if_the_start_fails_and_refuses_a_pipe(namespace, tmp_path):
    old, pipe = tmp_path / "old.pcap", tmp_path / "pipe"
    old.write_bytes(b"precious" * 1000)
    os.mkfifo(pipe)
    with pytest.raises(ibpy.InvalidArgument, match="MTU"):
        Interface("ib0", device="soft0", netns=namespace, mtu=9000, capture=old)
    assert old.read_bytes() == b"precious" * 1000
    Interface("ib0", device="soft0", netns=namespace, capture=old).close()
    assert b"precious" not in old.read_bytes()
    with pytest.raises(LinkError, match="regular file"):
        Interface("ib0", device="soft0", netns=namespace, capture=pipe)


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_ctrl_c_at_any_point_of_making_one_leaves_nothing(namespace, mode):
    def make():
        link = Interface("ib0", device="soft0", netns=namespace, mode=mode, queue_depth=8)
        sys.setprofile(None)  # no Ctrl-C from here on
        link.close()

    make()  # so that everything is imported
    with nothing_left_behind():
        assert interrupt_everywhere(make) > 10
    assert interfaces(namespace) == []


def test_a_thread_that_outlives_the_main_one_can_make_and_use_a_link(soft_fabric):
    script = """if True:
        import threading
        from ibpy.ipoib._pair import node
        from tests.ipoib.traffic import ping
        early = node("soft0", 1, mode="connected")
        a = early.__enter__()
        def late():
            threading.main_thread().join()
            with node("soft1", 2, mode="connected") as b:
                ping(a, b.address, "-Mdo -s60000")
                print(len(a.interface.status()["connections"]))
        threading.Thread(target=late).start()
    """
    result = run_script(script, cwd=Path(__file__).parents[2])
    assert (result.returncode, result.stdout, result.stderr) == (0, "1\n", "")


def test_a_forked_child_neither_closes_the_interface_nor_keeps_it(namespace):
    def child(pipe):
        link.close()
        with pytest.raises(ibpy.ClosedError):
            link.status()
        pipe.send("closed")
        pipe.recv()

    with Interface("ib0", device="soft0", netns=namespace) as link, forked(child) as (_, pipe):
        assert pipe.recv() == "closed"
        assert read_status("ib0", netns=namespace)["carrier"]
        link.close()
        assert interfaces(namespace) == []


def test_running_out_of_descriptors_at_any_point_is_an_error_of_ibpys(namespace):
    script = """if True:
        import errno, os, resource, socket, ibpy
        from ibpy.ipoib import Interface
        def make():
            Interface("ib0", device="soft0", queue_depth=8).close()
        make()
        for limit in range(3, 200):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 200))
            try:
                make()
                break
            except ibpy.Error as error:
                print(getattr(error, "errno", None) == errno.EMFILE)
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
    """
    result = namespace.call(run_script, script)
    assert result.returncode == 0, result.stderr
    assert "True" in result.stdout


def test_a_missing_program_is_an_error_of_ibpys_and_of_the_usual_class(namespace):
    with pytest.raises(FileNotFoundError, match="/no/such/program") as raised:
        namespace.run(["/no/such/program"])
    assert isinstance(raised.value, ibpy.Error)
