import errno
import time

import pytest

import ibpy
from ibpy import Status
from ibpy.lab.faults import Faults
from tests.lab.soft.support import PATIENCE, End, event_types, open_ends, path_to

NUMBERS = range(200)


@pytest.fixture
def faults(fabric):
    with Faults("soft0") as faults:
        yield faults


def survivors(faults, seed):
    with open_ends("UD") as (a, b):
        b.expect()
        faults.impair(drop=0.3, seed=seed)
        a.send(*NUMBERS)
        return b.received()


def test_a_seed_fixes_which_datagrams_are_lost(faults):
    first = survivors(faults, seed=1)
    assert 110 < len(first) < 170
    assert faults.counters()["dropped_by_fault"] == len(NUMBERS) - len(first)
    assert survivors(faults, seed=1) == first != survivors(faults, seed=2)


def test_duplicates(faults, ud):
    a, b = ud
    b.expect()
    faults.impair(duplicate=1)
    a.send(1, 2)
    assert b.received() == [1, 1, 2, 2]


def test_reordered_datagrams_all_arrive_even_the_last(faults, ud):
    a, b = ud
    b.expect()
    faults.impair(reorder=1)
    a.send(*range(21))
    arrived = b.received(21)
    assert arrived != sorted(arrived) == list(range(21))


def test_a_delay_keeps_the_order(faults, ud):
    a, b = ud
    b.expect()
    faults.impair(delay=0.1)
    start = time.monotonic()
    a.send(*NUMBERS)
    assert b.received(1) == [0]
    assert time.monotonic() - start >= 0.1
    assert b.received(len(NUMBERS) - 1) == list(NUMBERS[1:])


def test_impairments_touch_one_direction_and_end(faults, ud):
    a, b = ud
    a.expect()
    b.expect()
    faults.impair(drop=1)
    a.send(1)
    b.send(2)
    faults.impair()
    a.send(3)
    assert (a.received(), b.received()) == ([2], [3])


def test_rc_suffers_only_when_asked(faults, rc):
    a, b = rc
    b.expect()
    faults.impair(drop=1)
    assert a.send(1) == [Status.SUCCESS]
    faults.impair(drop=1, reliable=True)
    assert a.send(2) == [Status.RETRY_EXC_ERR]
    assert faults.counters()["dropped_by_fault"] == 1 + 6


def test_a_chosen_send_fails_and_is_not_sent(faults, rc):
    a, b = rc
    b.expect()
    faults.fail_completion("ibv_wc_rem_op_err", after=1)
    assert a.send(1, 2, 3) == [Status.SUCCESS, Status.REM_OP_ERR, Status.WR_FLUSH_ERR]
    assert b.received() == [1]


def test_a_failure_can_be_aimed_at_one_qp_and_happens_once(faults, ud):
    a, b = ud
    other = End(a.device, "UD")
    faults.fail_completion(Status.LOC_PROT_ERR, qp_num=a.qp.qp_num)
    assert other.send(1, to=b.qp.endpoint) == [Status.SUCCESS]
    assert (a.send(1), a.qp.state) == ([Status.LOC_PROT_ERR], ibpy.QPState.SQE)
    a.qp.modify(ibpy.QPState.RTS)
    assert a.send(1) == [Status.SUCCESS]


def test_a_chosen_receive_fails_both_ends(faults, rc):
    a, b = rc
    b.expect(2)
    faults.on("soft1").fail_completion(Status.LOC_ACCESS_ERR, queue="recv")
    assert a.send(1) == [Status.REM_OP_ERR]
    statuses = [wc.status for wc in b.receives.wait(2, PATIENCE, check=False)]
    assert statuses == [Status.LOC_ACCESS_ERR, Status.WR_FLUSH_ERR]


def test_registrations_fail_as_counted(faults, rc):
    def outcome():
        try:
            return len(rc[0].pd.alloc(8))
        except ibpy.VerbsError as error:
            return errno.errorcode[error.errno]

    faults.fail_registration(errno.EAGAIN, after=1, count=2)
    assert [outcome() for _ in range(4)] == [8, "EAGAIN", "EAGAIN", 8]


def test_a_port_that_is_down_carries_nothing_either_way(faults, ud):
    a, b = ud
    a.expect()
    b.expect()
    events = a.device.events()
    faults.port_down()
    assert a.device.port.query().state == ibpy.PortState.DOWN
    a.send(1)
    b.send(2)
    faults.port_up()
    a.send(3)
    assert (a.received(), b.received()) == ([], [3])
    assert event_types(events) == ["PORT_ERR", "PORT_ACTIVE"]
    assert faults.counters()["dropped_port_down"] == 2


def test_rc_rides_out_a_short_outage(faults):
    with ibpy.open("soft0") as first, ibpy.open("soft1") as second:
        a, b = End(first, "RC"), End(second, "RC")
        a.qp.connect(b.qp.endpoint, ack_timeout=17)
        b.qp.connect(a.qp.endpoint)
        b.expect()
        faults.port_down()
        a.qp.post_send(bytes([0, 0, 0, 7]))
        faults.port_up()
        assert b.received(1) == [7]
        assert faults.counters()["ack_timeouts"] >= 1


def test_after_a_gid_change_only_the_new_gid_is_reached(faults, ud):
    a, b = ud
    a.expect()
    events = a.device.events()
    faults.change_gid("192.0.2.77")
    assert event_types(events) == ["GID_CHANGE"]
    assert str(a.device.port.gids()[1].gid) == "::ffff:192.0.2.77"
    b.send(1)
    b.send(2, to=b.pd.create_ah(path_to(a, dgid="192.0.2.77")).to(a.qp.qp_num, a.qp.endpoint.qkey))
    assert a.received() == [2]


def test_after_a_lid_change_only_the_new_lid_is_reached(subnet):
    with open_ends("UD") as (a, b), Faults("soft0") as faults:
        a.expect()
        events = a.device.events()
        faults.change_lid(99)
        faults.reregister()
        assert event_types(events) == ["LID_CHANGE", "CLIENT_REREGISTER"]
        b.send(1)
        b.send(2, to=b.pd.create_ah(path_to(a)).to(a.qp.qp_num, a.qp.endpoint.qkey))
        assert a.received() == [2]


@pytest.mark.parametrize(
    ("pkey", "arrives"), [(0x8010, True), (0x0010, False), (0x8020, False), (0, False)], ids=hex
)
def test_a_limited_member_hears_only_full_members_of_its_partition(subnet, pkey, arrives):
    with open_ends("UD", pkey=0x8010) as (a, b), Faults("soft0") as faults:
        b.expect()
        faults.change_pkeys([0xFFFF, pkey])
        a.send(1)
        assert b.received() == [1] * arrives
        assert subnet.port("soft1").counters()["dropped_bad_pkey"] == 1 - arrives


def test_a_failed_device_flushes_closes_and_can_be_reopened_once_mended(faults, rc):
    a, b = rc
    a.expect(1)
    events = a.device.events()
    faults.fail_device()
    assert [wc.status for wc in a.receives.poll()] == [Status.WR_FLUSH_ERR]
    assert event_types(events) == ["DEVICE_FATAL"]
    assert b.send(1) == [Status.RETRY_EXC_ERR]
    for doomed in a.device.alloc_pd, lambda: ibpy.open("soft0"):
        with pytest.raises(ibpy.VerbsError):
            doomed()
    a.device.close()
    faults.clear()
    with open_ends("RC") as (a, b):
        b.expect()
        assert a.send(1) == [Status.SUCCESS]


def test_clear_restores_every_port_without_a_detour(fabric, faults, ud):
    a, b = ud
    before = [port.settings() for port in fabric.ports]
    faults.port_down()
    faults.port_up()
    faults.impair(drop=1)
    faults.fail_completion(Status.GENERAL_ERR)
    faults.on("soft1").change_gid("2001:db8::1", index=3)
    faults.on("soft1").change_gid("192.0.2.9")
    events = a.device.events()
    event_types(events)
    faults.clear()
    assert [port.settings() for port in fabric.ports] == before
    assert event_types(events) == []
    b.expect()
    assert (a.send(1), b.received()) == ([Status.SUCCESS], [1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.impair(drop=30), "drop must be from 0 to 1"),
        (lambda f: f.impair(delay=float("nan")), "delay must be from 0 to 60"),
        (lambda f: f.fail_completion(Status.SUCCESS), "not a failure"),
        (lambda f: f.fail_completion("RETRY_EXC_ERR", queue="both"), "queue must be"),
        (lambda f: f.fail_registration(after=-1), "after must be"),
        (lambda f: f.change_gid("ff02::1"), "multicast"),
        (lambda f: f.change_gid("fe80::1", index=8), "index must be"),
        (lambda f: f.change_lid(0xC000), "lid must be"),
        (lambda f: f.change_pkeys("ffff"), "must be a list"),
        (lambda f: f.change_pkeys([0xFFFF] * 65), "holds 64 entries"),
        (lambda f: f.on("rxe0"), "choose from soft0, soft1"),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(fabric, faults, call, message):
    before = fabric.port("soft0").settings()
    with pytest.raises(ibpy.InvalidArgument, match=message):
        call(faults)
    assert fabric.port("soft0").settings() == before
