"""The client against an SA that is slow, busy, lossy, moved or wrong."""

import asyncio
import dataclasses
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ibpy
from ibpy.sa import (
    ClassPortInfo,
    NodeRecord,
    NoPath,
    PathRecord,
    SAClient,
    SAError,
)
from ibpy.verbs._addressing import path_cache
from tests.leaks import no_new_threads
from tests.sa.fake_sa import FIRST_GUID, SILENCE, FakeSA, gid_of, reply
from tests.waiting import eventually


def last_query(fake):
    return PathRecord.unpack(fake.requests[-1].data[32:])


def test_a_path_has_the_sas_values(sa):
    assert sa.path(gid_of(7)) == ibpy.Path(
        dgid=gid_of(7), sgid=gid_of(2), dlid=7, slid=2, sl=1, sl_source="sa", mtu=2048,
        rate_gbps=40, packet_lifetime=0,
    )  # fmt: skip


def test_an_sl_that_was_asked_for_says_so(sa):
    assert sa.path(7, sl=1).sl_source == "override"


@pytest.mark.parametrize(
    ("asked", "sent"), [(None, 0x8030), (0x10, 0x8010), ("0x8020", 0x0020), ("ffff", 0xFFFF)]
)
def test_a_query_always_has_a_pkey_from_the_ports_table(network, fake, port, asked, sent):
    network.configure(2, pkeys=(0, 0x8030, 0x0010, 0x8010, 0x0020, 0xFFFF))
    with SAClient(port) as sa:
        sa.path(7, pkey=asked)
    assert last_query(fake).pkey == sent
    assert int.from_bytes(fake.requests[-1].data[24:32]) & 1 << 13


def test_an_absent_partition_fails_without_a_query_and_lists_the_table(sa, fake):
    with pytest.raises(NoPath, match="not in partition 0x8010; its P_Keys are 0xffff"):
        sa.path(7, pkey=0x8010)
    assert not fake.requests


def test_no_path_is_not_cached(sa, fake):
    fake.trick = lambda request: reply(request, status=0x0300)
    with pytest.raises(NoPath, match="no path to LID 7 with service_id 0x10"):
        sa.path(7, service_id=16)
    fake.trick = lambda request: None
    assert sa.path(7, service_id=16).dlid == 7


@pytest.mark.usefixtures("patient")
def test_a_hundred_callers_share_one_query_and_repeats_come_from_the_cache(sa, fake):
    barrier = threading.Barrier(100)

    def look_up(_):
        barrier.wait()
        return sa.path(7)

    with ThreadPoolExecutor(100) as threads:
        paths = [*threads.map(look_up, range(100)), sa.path(7), sa.submit_path(7).result(0)]
    assert (len(set(paths)), len(fake.requests)) == (1, 1)


@pytest.mark.usefixtures("patient")
def test_two_clients_of_a_port_share_a_query_and_outlive_each_other(port, sa, fake):
    fake.trick = lambda request: SILENCE
    with SAClient(port) as other:
        theirs, ours = other.submit_path(7), sa.submit_path(gid_of(7))
        by_lid = sa.submit_path("7")
        eventually(lambda: len(fake.requests) == 2)
    assert isinstance(theirs.exception(0), ibpy.ClosedError)
    for request in fake.requests:
        fake.agent.send(fake.answer(request), fake.client)
    assert (ours.result(30), len(fake.requests)) == (by_lid.result(30), 2)


def test_whatever_steers_the_sl_is_part_of_the_cache_key(sa, fake):
    for fake.sl, options in enumerate([{}, {"service_id": 1}, {"qos_class": 1}, {"pkey": 0xFFFF}]):
        assert sa.path(7, **options).sl == fake.sl
    assert sa.path(7).sl == 0


def test_the_cache_ages_is_bounded_and_can_be_off(port, fake, monkeypatch):
    monkeypatch.setattr(path_cache, "MAX_PATHS", 2)
    with SAClient(port) as sa, SAClient(port, cache_time=0) as uncached:
        assert [sa.path(lid).sl for lid in (5, 6, 7)] + [uncached.path(7).sl] == [1] * 4
        fake.sl = 2
        assert [sa.path(7).sl, sa.path(6).sl, sa.path(5).sl, uncached.path(7).sl] == [1, 1, 2, 2]
        monkeypatch.setattr(path_cache, "monotonic", lambda: time.monotonic() + 61)
        assert sa.path(7).sl == 2


@pytest.mark.parametrize("spelling", [7, str(gid_of(7)), FIRST_GUID + 7])
def test_invalidate_forgets_one_destination_in_any_spelling(sa, fake, spelling):
    assert (sa.path(7).sl, sa.path(8).sl) == (1, 1)
    fake.sl = 2
    sa.invalidate(spelling)
    assert (sa.path(7).sl, sa.path(8).sl) == (2, 1)


def test_an_unhashable_destination_works(sa):
    assert sa.path(bytearray(gid_of(7))).dlid == 7


@pytest.mark.usefixtures("patient")
def test_outstanding_queries_stay_under_the_cap(port, fake):
    fake.trick = lambda request: SILENCE
    with SAClient(port, max_in_flight=10, timeout=60) as sa:
        futures = [sa.submit_path(lid) for lid in range(1, 1001)]
        for answered in range(1000):
            eventually(lambda: len(fake.requests) > answered)  # noqa: B023
            assert len(fake.requests) <= answered + 10
            fake.agent.send(fake.answer(fake.requests[answered]), fake.client)
        assert [future.result(30).dlid for future in futures] == list(range(1, 1001))


def test_a_thousand_paths_get_through_loss(network, sa):
    network.loss, network.duplication, network.reordering = 0.1, 0.1, 0.2
    assert [path.dlid for path in sa.paths(range(1, 1001))] == list(range(1, 1001))


def test_paths_reports_each_failure_in_its_place(sa):
    sa.path(5)
    results = sa.paths([5, 6000, "fe80::g", (6, {"service_id": 9}), (6, {"pkey": 0x10}), 5])
    kinds = [ibpy.Path, NoPath, ibpy.InvalidArgument, ibpy.Path, NoPath, ibpy.Path]
    assert [type(result) for result in results] == kinds
    assert sa.paths([]) == []
    with pytest.raises(TypeError, match="no option 'colour'"):
        sa.paths([(6, {"colour": 1})])


def test_the_timeout_of_paths_is_for_them_all(sa, fake):
    fake.trick = lambda request: SILENCE
    assert {type(result) for result in sa.paths(range(1, 4000), timeout=0.1)} == {ibpy.Timeout}


def test_busy_is_retried_and_is_never_no_path(sa, fake):
    fake.trick = lambda request: reply(request, status=0x0301)
    with pytest.raises(ibpy.Timeout, match="the SA at LID 1, asked from memory:2, stayed busy"):
        sa.path(7, timeout=1)
    assert len(fake.requests) < 12
    future = sa.submit_path(7)
    fake.trick = lambda request: None
    assert future.result(30).dlid == 7


def test_a_silent_sa_times_out_on_time(sa, fake):
    fake.trick = lambda request: SILENCE
    start = time.monotonic()
    with pytest.raises(ibpy.Timeout, match="did not answer"):
        sa.path(7, timeout=0.2)
    assert 0.2 <= time.monotonic() - start < 5


def test_an_answer_slower_than_the_retries_still_counts(sa, fake):
    fake.trick = lambda request: SILENCE
    future = sa.submit_path(7)
    eventually(lambda: len(fake.requests) > 2)
    eventually(
        lambda: fake.agent.send(fake.answer(fake.requests[0]), fake.client) and future.done()
    )
    assert future.result().dlid == 7


def test_failover_moves_pending_queries_and_drops_the_cache(network, sa, fake):
    changes = []
    sa.on_change(lambda: changes.append(sa.submit_path(7)))
    assert sa.path(7).sl == 1
    fake.port.close()
    pending = sa.submit_path(8)
    assert sa.path(7).sl == 1
    FakeSA(network, 3, sl=3)
    network.configure(2, sm_lid=3)
    assert (pending.result(30).sl, eventually(lambda: changes)[0].result(30).sl) == (3, 3)


def test_a_port_that_is_down_fails_at_once_and_recovers(network, sa):
    sa.on_change((changed := threading.Event()).set)
    sa.path(7)
    network.configure(2, state="DOWN")
    assert changed.wait(30)
    with pytest.raises(ibpy.StateError, match="memory:2 is DOWN"):
        sa.path(7)
    network.configure(2, state="ACTIVE")
    assert sa.path(7).dlid == 7


def redirect(request, **target):
    info = ClassPortInfo(redirect_qpn=1, redirect_qkey=0x80010000, redirect_pkey=0xFFFF)
    return reply(request, dataclasses.replace(info, **target), status=2)._replace(attribute=1)


def test_a_redirect_is_followed_until_its_target_falls_silent(network, sa, fake):
    other = FakeSA(network, 3, sl=3)
    fake.trick = lambda request: redirect(request, redirect_lid=3, redirect_sl=4)
    assert (sa.path(7).sl, other.client.sl) == (3, 4)
    fake.trick = lambda request: None
    assert sa.path(8).sl == 3
    other.port.close()
    assert sa.path(9).sl == 1


def test_a_redirect_by_gid_is_resolved_first(network, sa, fake):
    FakeSA(network, 3, sl=3)
    fake.trick = lambda r: last_query(fake).dlid and redirect(r, redirect_gid=gid_of(3))
    assert sa.path(7).sl == 3


@pytest.mark.parametrize(
    "target",
    [{"redirect_lid": 1}, {"redirect_gid": gid_of(3)}, {"redirect_lid": 3, "redirect_pkey": 0x10}],
)
def test_a_redirect_that_leads_nowhere_is_an_error(sa, fake, target):
    fake.trick = lambda request: redirect(request, **target)
    with pytest.raises(SAError, match="redirects"):
        sa.path(7)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"mtu": 9}, "MTU code 9"), ({"pkey": 0}, "P_Key 0x0000"), ({"dlid": 8}, "gave one to")],
)
def test_an_unusable_record_is_an_error_and_not_no_path(sa, fake, changes, words):
    record = PathRecord(**{"dlid": 7, "mtu": 4, "pkey": 0xFFFF} | changes)
    fake.trick = lambda request: reply(request, record)
    with pytest.raises(SAError, match=words) as error:
        sa.path(7)
    assert not isinstance(error.value, NoPath)


def node(lid, description, node_guid=None, local_port=1):
    return NodeRecord(
        lid=lid, description=description, port_guid=FIRST_GUID + lid, local_port=local_port,
        node_guid=node_guid or 0x10000 + lid,
    )  # fmt: skip


def test_nodes_are_found_by_description_host_name_or_node_guid(sa, fake):
    fake.nodes = [node(9, "two mlx5_0", 0xAAAAA, 2), node(8, "two mlx5_0", 0xAAAAA), node(7, "one")]
    assert [sa.path(d).dlid for d in ("one", "two mlx5_0", "two", 0xAAAAA)] == [7, 8, 8, 8]
    with pytest.raises(NoPath, match="no node named 'tw'"):
        sa.path("tw")


def test_a_name_that_two_nodes_have_is_refused(sa, fake):
    fake.nodes = [node(7, "host \x1b[2Ja"), node(8, "host b")]
    with pytest.raises(SAError, match="give a GUID, such as 0200:0000:0000:0007") as error:
        sa.path("host")
    assert str(error.value).isprintable()


def test_a_large_table_comes_by_rmpp(network, sa, fake):
    fake.nodes = [node(lid, f"node{lid}") for lid in range(1, 1001)]
    network.reordering = network.duplication = 0.2
    assert sa.table(NodeRecord) == fake.nodes


def test_asyncio_has_the_same_answers_and_leaves_nothing_behind(sa, fake, caplog):
    async def main():
        paths = await asyncio.gather(*(sa.path_async(lid) for lid in range(1, 200)))
        assert paths == await sa.paths_async(range(1, 200))
        assert (await sa.get_async(PathRecord, dlid=7)).sl == 1
        assert await sa.table_async(NodeRecord) == []
        with pytest.raises(NoPath):
            await sa.path_async(6000)
        fake.trick = lambda request: SILENCE
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sa.path_async(300), 0.05)
        return asyncio.create_task(sa.path_async(301))

    assert asyncio.run(main()).cancelled()
    fake.trick = lambda request: None
    assert (sa.path(300).dlid, sa.path(301).dlid, caplog.text) == (300, 301, "")


def test_a_callback_that_would_block_is_told_so(network, sa, caplog):
    sa.on_change(lambda: sa.path(7))
    network.configure(2, lmc=1)
    eventually(lambda: "use a submit_ method" in caplog.text)
    assert sa.path(7).dlid == 7


def test_neither_an_exit_nor_a_lack_of_threads_ends_the_watch(network, sa, caplog):
    sa.on_change(sys.exit)
    sa.on_change((changed := threading.Event()).set)
    with no_new_threads():
        eventually(lambda: "cannot start a thread" in caplog.text)
    network.configure(2, lmc=1)
    assert changed.wait(30)


def test_closing_ends_the_threads_and_refuses_even_cached_paths(port, sa):
    sa.path(7)
    for _ in range(2):
        sa.close()
    assert "ibpy-sa-memory:2" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(ibpy.ClosedError, match="memory:2 is closed"):
        sa.path(7)


def test_a_port_that_fails_wakes_every_waiter(network, sa, fake):
    fake.trick = lambda request: SILENCE
    futures = [sa.submit_path(lid) for lid in range(1, 200)]
    network.close()
    assert {type(future.exception(30)) for future in futures} == {ibpy.ClosedError}


def test_a_forked_child_is_refused(sa):
    if (child := os.fork()) == 0:
        try:
            sa.path(7)
        except ibpy.ClosedError:
            sa.close()
            os._exit(0)
        finally:
            os._exit(2)
    assert (os.waitpid(child, 0)[1], sa.path(7).dlid) == (0, 7)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"service_id": -1}, "service_id must be from 0"),
        ({"qos_class": "4096"}, "qos_class must be from 0 to 4095"),
        ({"pkey": 0x8000}, "names no partition"),
        ({"mtu": 1500}, "one of 256, 512, 1024, 2048, 4096"),
        ({"rate_gbps": "fast"}, "rate_gbps must be"),
        ({"timeout": 0}, "timeout must be above 0"),
    ],
)
def test_a_bad_option_is_named(sa, options, words):
    with pytest.raises(ibpy.InvalidArgument, match=words):
        sa.path(7, **options)


def test_the_sa_may_answer_with_another_dgid(sa, fake):
    alias = PathRecord(dgid=gid_of(99), sgid=gid_of(2), dlid=7, mtu=4, pkey=0xFFFF)
    fake.trick = lambda request: reply(request, alias)
    assert sa.path(gid_of(7)).dgid == gid_of(99)
    fake.trick = lambda request: None
    sa.invalidate(gid_of(7))
    assert sa.path(gid_of(7)).dgid == gid_of(7)


def test_a_bad_field_is_named(sa):
    with pytest.raises(ibpy.InvalidArgument, match="cannot be selected by 'name'; use lid, "):
        sa.table(NodeRecord, name="x")


@pytest.mark.parametrize(
    ("text", "value"),
    [("0000000001061388", 0x1061388), ("1000000000000ABC", 0x1000000000000ABC), ("5000", 5000)],
)
def test_the_spellings_of_a_service_id(sa, fake, text, value):
    sa.path(7, service_id=text)
    assert last_query(fake).service_id == value


def test_a_port_that_knows_no_sm_fails_at_once_and_works_once_it_does(network, fake):
    with SAClient(network.attach(3, sm_lid=0), timeout=3600) as sa:
        for ask in lambda: sa.path(7), lambda: sa.table(NodeRecord), lambda: sa.join("ff12::1"):
            with pytest.raises(ibpy.Timeout, match="knows no subnet manager"):
                ask()
        network.configure(3, sm_lid=1)
        assert sa.path(7).sl_source == "sa"


def test_a_port_whose_state_cannot_be_read_holds_up_neither_a_call_nor_close(network, monkeypatch):
    release = threading.Event()
    sa = SAClient(network.attach(3, sm_lid=0))
    monkeypatch.setattr(ibpy.mad.MadPort, "status", lambda _: release.wait(3600) and status)
    status = sa._source.session.status
    with pytest.raises(ibpy.Timeout, match="could not be read"):
        sa.path(7, timeout=0.1)
    sa.close()
    release.set()
