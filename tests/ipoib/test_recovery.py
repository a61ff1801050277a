"""A checksummed transfer goes on through each fault. `pytest -s` shows the times to recover."""

import gc
import os
import time
import weakref
from contextlib import contextmanager

import pytest

import ibpy
from ibpy._conformance.links import skipped_if_lacking
from ibpy.ipoib import Interface, LinkError, Namespace
from ibpy.ipoib._pair import linked_pair, node
from tests.ipoib.traffic import Transfer, arrives, new_socket, ping, run
from tests.processes import descriptors, memory_in_use
from tests.waiting import eventually

both_modes = pytest.mark.parametrize("mode", ["datagram", "connected"])


def datagram_qp(node):
    return node.interface._driver.link.transport.datagram.qp


def has_carrier(node):
    return "NO-CARRIER" not in run(node, "ip link show ib0")


def seconds_until_answered(a, b):
    """Datagrams measure the link alone, without TCP's own waits."""
    started = time.monotonic()
    for source, sink in ((a, b), (b, a)):
        with new_socket(source, sink.address) as sender, new_socket(sink, sink.address) as receiver:
            receiver.bind((sink.address, 0))
            eventually(lambda: arrives(sender, receiver.getsockname(), receiver))
    return time.monotonic() - started


@contextmanager
def surviving(name, a, b):
    """The block makes a fault and, if it lasts, ends it."""
    with Transfer(a, b) as stream:
        stream.flows()
        yield
        print(f"\n{name}: recovered in {seconds_until_answered(a, b):.2f} s")
        stream.flows()


def port_flap(faults, a):
    faults.port_down()
    eventually(lambda: not a.interface.carrier and not has_carrier(a))
    assert "DOWN" in a.interface.status()["no_carrier_reason"]
    faults.port_up()


def new_gid(faults, a):
    faults.change_gid(f"192.0.2.{100 + a.interface.stats()['restarts'] % 100}")


def moved_pkey(faults, a):
    was_first = a.interface._driver.link.port.pkey_index == 0
    faults.change_pkeys([0x8010, 0xFFFF] if was_first else [0xFFFF, 0x8010])


SOFT_FAULTS = {
    "port down and up": port_flap,
    "GID change": new_gid,
    "P_Key change": moved_pkey,
    "failed send": lambda faults, a: faults.fail_completion("LOC_PROT_ERR"),
    "failed receive": lambda faults, a: faults.fail_completion("LOC_LEN_ERR", queue="recv"),
}


@both_modes
@pytest.mark.parametrize("fault", SOFT_FAULTS)
def test_a_fault_of_the_embedded_device(soft_faults, fault, mode, caplog):
    caplog.set_level("INFO", "ibpy.ipoib")
    with linked_pair("soft0", "soft1", mode=mode, pkey=0xFFFF) as (a, b):
        with surviving(f"{fault}, {mode}", a, b):
            SOFT_FAULTS[fault](soft_faults, a)
        assert "no carrier" in caplog.text or "no longer connected" in caplog.text
        eventually(lambda: has_carrier(a))


@both_modes
def test_loss_duplicates_and_reordering(soft_faults, mode):
    with linked_pair("soft0", "soft1", mode=mode) as (a, b):
        for faults in (soft_faults, soft_faults.on("soft1")):
            faults.impair(drop=0.02, duplicate=0.02, reorder=0.02, seed=1, reliable=True)
        with Transfer(a, b, size=4 << 20):
            pass
    assert sum(count for name, count in soft_faults.counters().items() if "dropped" in name)


@pytest.mark.rdma("multicast")
@pytest.mark.parametrize("state", ["ERR", "SQD"], ids=["error", "stall"])
def test_a_queue_pair_that_fails_or_stalls(rdma_device, devices, state, caplog):
    with linked_pair(*devices) as (a, b):
        with surviving(f"QP in {state} on {devices[0]}", a, b), skipped_if_lacking():
            datagram_qp(a).modify(ibpy.QPState[state])
        assert a.interface.stats()["restarts"] == 1
    assert ("no send finished" in caplog.text) == (state == "SQD")


@pytest.mark.rdma("multicast", "real")
@both_modes
def test_a_real_port_that_goes_down(devices, faults, mode):
    with linked_pair(*devices, mode=mode) as (a, b), surviving(f"{devices[0]} port, {mode}", a, b):
        port_flap(faults, a)


def test_a_port_that_is_down_at_the_start(soft_faults):
    soft_faults.port_down()
    with (
        Namespace() as namespace,
        Interface("ib0", device="soft0", netns=namespace, addresses=["203.0.113.1/24"]) as link,
        node("soft1", 2) as b,
    ):
        with pytest.raises(ibpy.Timeout, match="no carrier .* is DOWN"):
            link.wait_for_carrier(0.1)
        soft_faults.port_up()
        link.wait_for_carrier(60)
        ping(b, "203.0.113.1")
        eventually(lambda: link.mtu == b.interface.mtu)


def test_a_partition_that_is_taken_away_and_given_back(soft_faults):
    for faults in (soft_faults, soft_faults.on("soft1")):
        faults.change_pkeys([0xFFFF, 0x8010])
    with linked_pair("soft0", "soft1", pkey=0x8010) as (a, b), surviving("partition", a, b):
        soft_faults.change_pkeys([0xFFFF])
        eventually(lambda: "not in partition 0x8010" in str(a.interface.status()))
        soft_faults.change_pkeys([0xFFFF, 0x8020, 0x8010])


def test_a_restart_that_fails_is_tried_again(soft_faults, caplog):
    with linked_pair("soft0", "soft1") as (a, b), surviving("failed registration", a, b):
        soft_faults.fail_registration()
        datagram_qp(a).modify(ibpy.QPState.ERR)
    assert caplog.text.count("no carrier") == 2


def test_events_that_change_nothing_restart_nothing(soft_faults):
    with linked_pair("soft0", "soft1") as (a, b):
        with surviving("reregister", a, b):
            soft_faults.reregister()
            soft_faults.change_pkeys([0xFFFF, 0x8010])
            soft_faults.change_gid("2001:db8::77", index=5)
        assert a.interface.stats()["restarts"] == 0


def test_the_interface_taken_down_and_up_with_ip(soft_fabric):
    with linked_pair("soft0", "soft1") as (a, b), surviving("ip link down", a, b):
        run(b, "ip link set ib0 down")
        eventually(lambda: b.interface.status()["addresses"] == [f"{b.address}/24"])
        run(b, "ip link set ib0 up")


def test_a_failed_device_ends_the_interface(soft_faults):
    with linked_pair("soft0", "soft1") as (a, _):
        soft_faults.fail_device()
        with pytest.raises(LinkError, match="soft0 has failed"):
            a.interface.wait(60)
        assert "does not exist" in run(a, "ip link show ib0", check=False)


def test_deleting_the_interface_ends_it(soft_fabric):
    with node("soft0", 1) as a:
        run(a, "ip link del ib0")
        with pytest.raises(LinkError, match="someone has deleted the interface"):
            a.interface.wait(60)


@both_modes
def test_a_restart_frees_what_it_replaces(soft_faults, mode):
    with linked_pair("soft0", "soft1", mode=mode) as (a, b):
        replaced = weakref.ref(a.interface._driver.link)
        with surviving("port down and up", a, b):
            port_flap(soft_faults, a)
        eventually(lambda: gc.collect() >= 0 and replaced() is None)


@pytest.mark.soak
def test_ten_minutes_of_load_and_faults_leave_memory_and_descriptors_flat(soft_faults, caplog):
    caplog.set_level("ERROR", "ibpy.ipoib")  # or the records themselves would pile up
    seconds, samples = float(os.environ.get("IBPY_SOAK_SECONDS", 600)), []
    with (
        node("soft0", 1, mode="connected", pkey=0xFFFF) as a,
        node("soft1", 2, mode="connected") as b,
        node("soft1", 3) as c,
        Transfer(a, b) as connected,
        Transfer(c, a) as datagrams,
    ):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            soft_faults.impair(drop=0.001, reorder=0.001, seed=len(samples))
            for fault in SOFT_FAULTS.values():
                fault(soft_faults, a)
                time.sleep(1)
                connected.flows()
                datagrams.flows()
            samples.append((round(memory_in_use() / 2**20, 1), descriptors()))
        print(f"\n{a.interface.stats()}\n(MiB, descriptors) after each round of faults: {samples}")
    half = len(samples) // 2
    for measure, slack in ((0, 4), (1, 2)):
        values = [sample[measure] for sample in samples]
        assert min(values[-half // 2 :]) <= min(values[half // 2 : half]) + slack
