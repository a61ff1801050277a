from ipaddress import IPv4Address

import pytest

from ibpy.ipoib._host.netdev import parse_groups
from ibpy.ipoib._transport import groups
from ibpy.ipoib._transport.groups import GroupTable, Join, Leave
from ibpy.ipoib._wire.addresses import group_address


def group(number):
    return group_address(IPv4Address("239.0.0.0") + number, 0xFFFF)


def silent(link):
    return 0


@pytest.fixture
def table():
    return GroupTable()


def test_memberships_follow_the_host(table):
    assert table.set_memberships([group(1), group(2)]) == [
        Join(group(1), False),
        Join(group(2), False),
    ]
    assert table.set_memberships([group(2), group(3)]) == [Leave(group(1)), Join(group(3), False)]
    assert table.want(group(2)) == []


def test_a_refused_join_backs_off(table):
    table.set_memberships([group(1)])
    table.refused(group(1), now=0)
    retries = []
    for now in range(50):
        if table.expire(silent, now=now):
            retries.append(now)
            table.refused(group(1), now=now)
    assert retries == [2, 6, 14, 30, 46]


def test_a_send_only_group_is_left_when_idle_but_a_membership_is_not(table):
    table.set_memberships([group(1)])
    assert table.want(group(2)) == [Join(group(2), True)]
    for number in (1, 2):
        table.joined(group(number), now=0)
    assert table.expire(lambda link: 5, now=60) == []
    assert table.expire(lambda link: 5, now=120) == [Leave(group(2))]


def test_a_refused_send_only_group_is_not_asked_for_by_every_packet(table):
    table.want(group(1))
    table.refused(group(1), now=0)
    assert table.want(group(1)) == []
    table.expire(silent, now=2)
    assert table.want(group(1)) == [Join(group(1), True)]


def test_listening_replaces_a_send_only_join_whose_outcome_then_does_not_count(table):
    (first,) = table.want(group(1))
    leave, second = table.set_memberships([group(1)])
    assert (leave, second) == (Leave(group(1)), Join(group(1), False))
    assert (table.awaits(first), table.awaits(second)) == (False, True)


def test_both_kinds_have_a_limit(table):
    assert len(table.set_memberships(map(group, range(2000)))) == groups.MAX_MEMBERSHIPS
    assert sum(len(table.want(group(n))) for n in range(2000, 4000)) == groups.MAX_SEND_ONLY


def test_the_kernels_tables_are_read_for_one_interface():
    igmp = (
        "Idx\tDevice    : Count Querier\tGroup    Users Timer\tReporter\n"
        "1\tlo        :     1      V3\n\t\t\t\t010000E0     1 0:00000000\t\t0\n"
        "12\ta-long-name-here:     2      V3\n\t\t\t\tEF0101EF     1 0:00000000\t\t0\n"
    )
    igmp6 = (
        "1    lo              ff020000000000000000000000000001     1 0000000C 0\n"
        "12   ib0             ff050000000000000000000000010003     1 00000004 0\n"
        "12   ib0             ff010000000000000000000000000001     1 00000008 0\n"
    )
    assert list(map(str, parse_groups(igmp, igmp6, 12))) == ["239.1.1.239", "ff05::1:3"]
