"""The link under a real OpenSM. Each simulated host is a process, as ibsim requires."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import ibpy.lab
from ibpy.ipoib import Namespace
from ibpy.lab.soft import SoftFabric
from tests.ipoib.test_recovery import has_carrier, surviving
from tests.ipoib.traffic import daemon, ping, run, transfer
from tests.waiting import eventually

pytestmark = pytest.mark.skipif(not shutil.which("ibsim"), reason="needs ibsim and OpenSM")

NUMBERS = {"node1": 1, "node2": 2, "node3": 3, "storage": 4, "slow": 5, "mgmt": 6}


class Subnet:
    def __init__(self, variables, fabric, folder):
        self.variables, self.fabric, self._folder = variables, fabric, folder

    @contextmanager
    def hosts(self, *names, options=()):
        with ExitStack() as stack:
            yield [
                stack.enter_context(
                    daemon(
                        stack.enter_context(Namespace()),
                        NUMBERS[name],
                        *options,
                        env=os.environ | self.variables | {"SIM_HOST": name},
                        cwd=self._folder,
                    )
                )
                for name in names
            ]

    def sent(self, host, sl):
        return self.fabric.port(host).counters(sl)["tx_bytes"]

    def console(self, command):
        Path(self.variables["IBPY_IBSIM_CONSOLE"]).write_text(command + "\n")

    def saquery(self, *arguments):
        environment = os.environ | self.variables
        command = [shutil.which("saquery", path="/usr/sbin:/usr/bin"), *arguments]
        return subprocess.check_output(command, env=environment, cwd=self._folder, text=True)


@contextmanager
def new_subnet(folder, **options):
    with (
        ibpy.lab.fabric("ibsim", **options).up() as variables,
        SoftFabric.attach(variables["IBPY_SOFT_FABRIC"]) as fabric,
    ):
        yield Subnet(variables, fabric, folder)


@pytest.fixture(scope="module")
def subnet(privilege, tmp_path_factory):
    with new_subnet(tmp_path_factory.mktemp("subnet")) as made:
        yield made


def up(nodes):
    return [each.await_carrier() for each in nodes]


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_each_neighbours_sl_comes_from_its_path_record(subnet, mode):
    connected = mode == "connected"  # a connection has one SL, that of the end that made it
    with subnet.hosts("node1", "storage", options=["--mode", mode]) as nodes:
        node1, storage = up(nodes)
        before = subnet.sent("node1", 5), subnet.sent("storage", 5), subnet.sent("storage", 0)
        ping(node1, storage.address, "-s60000")
        transfer(node1, storage)
        transfer(storage, node1)
        assert subnet.sent("node1", 5) > before[0] + 2**20
        way_back = subnet.sent("storage", 5) - before[1], subnet.sent("storage", 0) - before[2]
        assert (way_back[0] > 2**20, way_back[1] > 2**20) == (connected, not connected)
        status = node1.status()
    assert [(p["sl"], p["sl_source"], p["dlid"]) for p in status["paths"]] == [(5, "sa", 15)]
    assert len(status["connections"]) == connected


def link_local_of(node):
    (address,) = eventually(lambda: [x for x in node.status()["addresses"] if "fe80" in x])
    return address


def test_a_second_interface_on_a_port_leaves_the_first_its_link_local_address(subnet):
    with subnet.hosts("node1") as (first,):
        assert link_local_of(first.await_carrier()) == "fe80::202:c903:0:21/64"
        environment = os.environ | subnet.variables | {"SIM_HOST": "node1"}
        with Namespace() as other, daemon(other, 9, env=environment, cwd=subnet._folder) as second:
            assert link_local_of(second.await_carrier()) != link_local_of(first)
            assert "address_conflict" not in first.status()["stats"]["drops"]


def test_a_group_is_left_by_the_last_interface_on_the_port(subnet):
    def is_member():
        query = "--mgid=ff12:601b:ffff::1:ff00:77", "--gid=fe80::2:c903:0:21"
        return "fe80::2:c903:0:21" in subnet.saquery("--smkey=1", "MCMR", *query)

    def with_the_group(prefix):
        return subnet.hosts("node1", options=["--address", f"2001:db8:{prefix}::77/64"])

    with with_the_group("a") as (first,), with_the_group("b") as (second,):
        for node in first, second:
            eventually(lambda: "1:ff00:77" in str(node.await_carrier().status()["groups"]))  # noqa: B023
        eventually(is_member)
        first.end(signal.SIGTERM)
        assert is_member()
        second.end(signal.SIGTERM)
        assert not is_member()


def test_outside_the_simulators_namespace_it_says_so(subnet):
    command = [sys.executable, "-m", "ibpy", "ipoib", "up", "ib0"]
    options = {"env": os.environ | subnet.variables, "cwd": subnet._folder, "timeout": 60}
    with Namespace() as other:
        result = other.run(command, capture_output=True, text=True, **options)
    assert (result.returncode, "--netns" in result.stderr) == (1, True)


def test_the_broadcast_group_sets_the_link_up_and_is_never_left(subnet):
    with subnet.hosts("node1", "node2") as nodes:
        node1, _ = up(nodes)
        ping(node1, "fe80::202:c903:0:31%ib0")
        ping(node1, "2001:db8::2")
        link_local_of(node1)
        status = node1.status()
    assert (status["mtu"], status["qkey"], status["pkey"]) == (2044, 0x0B1B, 0xFFFF)
    assert [x for x in status["addresses"] if "fe80" in x] == ["fe80::202:c903:0:21/64"]
    groups = {group["mgid"]: (group["membership"], group["mlid"]) for group in status["groups"]}
    assert groups["ff12:401b:ffff::ffff:ffff"] == ("full", 0xC000)
    assert groups["ff12:601b:ffff::1:ff00:2"][0] == "send-only"
    members = subnet.saquery("--smkey=1", "MCMR", "--mlid=0xc000", "--gid=fe80::2:c903:0:21")
    assert "fe80::2:c903:0:21" in members


@pytest.mark.parametrize("mode", ["datagram", "connected"])
def test_a_partition_has_its_own_sl_and_outsiders_stay_out(subnet, mode):
    with (
        subnet.hosts("node1", "node3", options=["--pkey", "0x8010", "--mode", mode]) as nodes,
        subnet.hosts("mgmt", options=["--mode", mode]) as (outsider,),
    ):
        node1, node3, _ = up([*nodes, outsider])
        before = subnet.sent("node1", 3), subnet.sent("node1", 0)
        transfer(node1, node3)
        assert subnet.sent("node1", 3) > before[0] + 2**20
        assert subnet.sent("node1", 0) == before[1]
        assert " 0 received" in run(outsider, f"ping -c1 -W1 {node1.address}", check=False)
        assert outsider.address not in str(node1.status())


def test_a_partition_that_the_port_is_not_in(subnet):
    with subnet.hosts("slow", options=["--pkey", "0x8010"]) as (outsider,):
        status, errors = outsider.end()
    assert status == 1
    assert "not in partition 0x8010; its P_Key table holds 0xffff" in errors


def test_no_broadcast_group_means_no_carrier(subnet):
    with subnet.hosts("node1", options=["--pkey", "0x8020"]) as (tenant,):
        assert not eventually(tenant.status)["carrier"]
        assert not has_carrier(tenant)
        status, errors = tenant.end(signal.SIGTERM)
    assert status == 0
    assert "ff12:401b:8020::ffff:ffff" in errors
    assert "0x0600" in errors


def test_a_cable_that_is_pulled(subnet):
    with subnet.hosts("node1", "node2") as nodes, surviving("cable", *up(nodes)):
        subnet.console('Unlink "node2"')
        eventually(lambda: not has_carrier(nodes[1]))
        subnet.console('ReLink "node2"')


@pytest.mark.parametrize("lid", [14, 40], ids=["new SM", "new SM and new LID"])
def test_the_subnet_manager_dies(privilege, tmp_path, lid):
    with new_subnet(tmp_path, standby=True) as subnet, subnet.hosts("node1", "node3") as nodes:
        node1, node3 = up(nodes)
        with surviving(f"new SM, LID from 14 to {lid}", node1, node3):
            os.kill(int(subnet.variables["IBPY_IBSIM_SM_PID"]), signal.SIGKILL)
            subnet.console(f'Baselid "node3"[1] {lid}')  # a living SM would put the old one back
            eventually(lambda: subnet.fabric.port("node1").settings().sm_lid == 15)
        assert {path["dlid"] for path in node1.status()["paths"]} == {lid}
        assert (node3.status()["stats"]["restarts"] > 0) == (lid != 14)
        with subnet.hosts("node2") as (newcomer,):
            ping(newcomer.await_carrier(), node1.address)
            ping(node3, "2001:db8::2")
