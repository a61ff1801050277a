"""Joining, leaving and staying joined."""

import asyncio
import threading

import pytest

import ibpy
from ibpy.mad import Method
from ibpy.sa import Group, JoinState, MCMemberRecord, SAClient, SAError, _groups
from tests.sa.fake_sa import SILENCE, FakeSA, reply
from tests.waiting import eventually

MGID = ibpy.Gid("ff12:401b:ffff::1")
MEMBER = MGID, 1


def last_request(fake):
    data = fake.requests[-1].data
    return int.from_bytes(data[24:32]), MCMemberRecord.unpack(data[32:])


def test_a_join_gives_the_groups_values_and_its_path(sa, fake):
    group = sa.join(str(MGID))
    assert (group.mlid, group.qkey, group.mtu, last_request(fake)[0]) == (
        0xC001,
        0xB1B,
        2048,
        0x10083,
    )
    assert (group.path.dgid, group.path.dlid, group.path.sl_source) == (MGID, 0xC001, "sa")
    sa.leave(group)
    assert (fake.members, last_request(fake)[0]) == (set(), 0x10003)


def test_like_sends_what_linux_sends_to_create_a_group(sa, fake):
    sa.join(MGID, like=Group(mgid=MGID, qkey=7, pkey=0xFFFF, mtu=1024, rate_gbps=10, sl=3))
    mask, record = last_request(fake)
    assert (mask, record.qkey, record.mtu, record.rate, record.sl) == (0x173F7, 7, 3, 3, 3)


def test_an_ipoib_mgid_names_its_partition(network, sa):
    with pytest.raises(SAError, match="not in partition 0x8010"):
        sa.join("ff12:401b:8010::1")
    network.configure(2, pkeys=(0xFFFF, 0x0010))
    assert sa.join("ff12:401b:8010::1").pkey == 0x8010


def test_a_refusal_names_the_group_and_the_status(sa, fake):
    fake.trick = lambda request: reply(request, status=0x0600)
    with pytest.raises(SAError, match=f"{MGID}: insufficient components .status 0x0600") as error:
        sa.join(MGID)
    assert error.value.status == 0x0600


def test_only_the_last_client_to_leave_tells_the_sa(port, sa, fake):
    with SAClient(port) as other:
        group = sa.join(MGID)
        assert other.join(MGID) == other.join(MGID) == group
        for _ in range(2):
            sa.leave(group)
        assert fake.members == {MEMBER}
        other.leave(group)
    assert not fake.members


def test_kinds_of_membership_are_kept_apart(sa, fake):
    sa.join(MGID)
    sa.leave(sa.join(MGID, state=JoinState.SEND_ONLY))
    assert fake.members == {MEMBER}


def test_a_quiet_leave_and_a_close_keep_the_port_a_member(sa, fake):
    sa.leave(sa.join(MGID), notify=False)
    sa.join("ff12:401b:ffff::2")
    sa.close()
    assert len(fake.members) == 2


def test_a_leave_whose_reply_is_lost_succeeds_and_does_not_undo_the_next_join(sa, fake):
    group = sa.join(MGID)

    def lose_one_reply(request):
        if request.method == Method.DELETE:
            fake.trick = lambda request: None
            fake.answer(request)
            return SILENCE
        return None

    fake.trick = lose_one_reply
    leaving = sa.submit_leave(group)
    sa.join(MGID)
    assert (leaving.result(0), fake.members) == (None, {MEMBER})


def test_a_new_sm_learns_of_the_groups_that_are_still_held(network, sa):
    sa.leave(sa.join("ff12:401b:ffff::2"))
    sa.join(MGID)
    standby = FakeSA(network, 3)
    refusals = iter([True])
    standby.trick = lambda request: next(refusals, None) and reply(request, status=0x0100)
    network.configure(2, sm_lid=3)
    assert eventually(lambda: standby.members) == {MEMBER}


def test_a_regular_renewal_reports_a_changed_group(port, fake, monkeypatch):
    monkeypatch.setattr(_groups, "RENEWAL_INTERVAL", 0.05)
    with SAClient(port) as sa:
        sa.on_change((changed := threading.Event()).set)
        sa.join(MGID)
        fake.mlid = 0xC002
        assert changed.wait(30)


def test_asyncio_joins_and_leaves(sa, fake):
    async def main():
        group = await sa.join_async(MGID)
        assert fake.members == {MEMBER}
        await sa.leave_async(group)

    asyncio.run(main())
    assert not fake.members


def test_bad_arguments_are_named(sa):
    with pytest.raises(ibpy.InvalidArgument, match="not a multicast GID"):
        sa.join("fe80::1")
    with pytest.raises(ibpy.InvalidArgument, match="one JoinState"):
        sa.join(MGID, state=3)
    with pytest.raises(ibpy.InvalidArgument, match="the Group that join returned"):
        sa.leave(MGID)


def test_a_join_that_is_queued_behind_another_keeps_its_timeout(sa, fake):
    fake.trick = lambda request: SILENCE
    first = sa.submit_join(MGID, timeout=60)
    with pytest.raises(ibpy.Timeout, match="an earlier request"):
        sa.join(MGID, timeout=0.05)
    fake.trick = lambda request: None
    assert first.result(60).mgid == MGID


def test_a_leave_that_times_out_in_the_queue_still_ends_the_renewals(sa, fake):
    group = sa.join(MGID)
    fake.trick = lambda request: SILENCE
    again = sa.submit_join(MGID, timeout=60)
    with pytest.raises(ibpy.Timeout):
        sa.leave(group, notify=False, timeout=0.05)
    fake.trick = lambda request: None
    again.result(60)
    eventually(lambda: not sa._source.memberships._held)
