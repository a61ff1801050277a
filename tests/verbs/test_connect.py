"""What `qp.connect` chooses. Tables that rxe cannot have come from embedded fabrics."""

import warnings
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ibpy
from ibpy import Gid, GidEntry, GidType, QPType
from ibpy._conformance.links import deliver, pattern
from ibpy._paths import resolver
from ibpy.lab._loopback import own_queues
from ibpy.lab.soft import PortSpec, SoftFabric
from ibpy.verbs._devices.port import Port
from tests.waiting import eventually


def new_qp(device, kind=QPType.RC, **options):
    queues = own_queues(device)
    return queues.pop("pd").create_qp(kind, **queues, **options)


def join(a, b, **options):
    a.connect(b.endpoint, **options)
    b.connect(a.endpoint, **options)


@pytest.fixture
def fabric():
    """fabric(settings of soft0, settings of soft1, **of both) gives the two open devices."""
    with ExitStack() as stack:

        def make(first=(), second=(), **both):
            specs = [
                PortSpec(**{"guid": 0x20 + n, "lid": 10 + n} | both | dict(own))
                for n, own in enumerate((first, second))
            ]
            made = stack.enter_context(SoftFabric.create(specs))
            stack.enter_context(made.activated())
            return [stack.enter_context(ibpy.open(f"soft{n}")) for n in (0, 1)]

        yield make


@pytest.fixture
def sa(monkeypatch):
    """Answers every query with `sa.answer` changed into it, and records the P_Keys asked for."""

    async def query(request, _deadline, _fresh):
        sa.pkeys.append(request.pkey)
        if sa.answer is None:
            raise ibpy.Timeout("the SA is silent")
        path = replace(request.default_path(), dlid=10 + request.dgid.guid - 0x20, sl_source="sa")
        return replace(path, **sa.answer)

    sa = SimpleNamespace(answer={}, pkeys=[], query=query, cached=lambda _: None)
    monkeypatch.setitem(vars(resolver), "_subnet", sa)
    monkeypatch.setattr(resolver, "_warned", set())
    return sa


TABLE = [
    ("fe80::1", GidType.ROCE_V1), ("fe80::1", GidType.ROCE_V2), ("2001:db8::1", GidType.ROCE_V2),
    ("10.1.0.1", GidType.ROCE_V1), ("10.1.0.1", GidType.ROCE_V2), ("10.2.0.1", GidType.ROCE_V1),
    ("10.2.0.1", GidType.ROCE_V2),
]  # fmt: skip


@pytest.mark.parametrize(
    ("pinned", "question", "index"),
    [
        (None, {}, 4),
        (None, {"address": "10.2.0.1"}, 6),
        (None, {"peer": "10.2.0.9"}, 6),
        (None, {"peer": "2001:db8::9"}, 2),
        (None, {"peer": "fe80::9"}, 1),
        (None, {"index": 3}, 3),
        (3, {"peer": "10.2.0.9"}, 3),
        (3, {"address": "10.1.0.1"}, 3),
        (3, {"address": "10.2.0.1"}, 6),
    ],
)
def test_the_gid_is_the_v2_entry_for_the_address_in_use(monkeypatch, pinned, question, index):
    table = [GidEntry(n, Gid(gid), kind, 1) for n, (gid, kind) in enumerate(TABLE)]
    monkeypatch.setattr(Port, "gids", lambda _: table)
    with ibpy.open("soft0", gid_index=pinned) as device:
        assert device.port.select_gid(**question).index == index
        with pytest.raises(ibpy.StateError, match="no GID at index 9; its table holds 0: fe80::1"):
            device.port.select_gid(index=9)


@pytest.mark.rdma("direct_connect")
def test_each_choice_can_be_read_back_and_overridden(rdma_device):
    port, (a, b, c, d) = rdma_device.port, (new_qp(rdma_device) for _ in range(4))
    join(a, b)
    assert (a.path.sgid, a.path.mtu) == (port.select_gid().gid, port.query().active_mtu)
    assert (a.query().timeout, a.query().rnr_retry) == (a.path.packet_lifetime + 1, 7)
    join(c, d, sl=3, mtu=256, ack_timeout=19, retry_count=2, rnr_retry=5, max_rd_atomic=1)
    now = c.query()
    assert (c.path.sl, c.path.sl_source, now.path_mtu) == (3, "override", 256)
    assert (now.timeout, now.retry_cnt, now.rnr_retry, now.max_rd_atomic) == (19, 2, 5, 1)
    assert deliver(c, d, pattern(3000)) == pattern(3000)
    with pytest.raises(ibpy.StateError, match=r"state RTS, not INIT; call reset\(\)"):
        a.connect(b.endpoint)


@pytest.mark.rdma("direct_connect")
def test_a_refused_connect_leaves_the_qp_ready_for_another(rdma_device):
    a, b = new_qp(rdma_device), new_qp(rdma_device)
    for options in {"sl": 16}, {"mtu": 1500}, {"retry_count": 8}, {"max_rd_atomic": 99}:
        with pytest.raises(ibpy.InvalidArgument, match=next(iter(options))):
            a.connect(b.endpoint, **options)
    with pytest.raises(ibpy.InvalidArgument, match="one type"):
        a.connect(replace(b.endpoint, qp_type=QPType.UD))
    with pytest.raises(TypeError, match="Endpoint"):
        a.connect(b.endpoint.pack())
    join(a, b)
    assert deliver(a, b) == b"ping"


@pytest.mark.guest
def test_rxe_uses_its_ipv4_gid_unless_told_otherwise():
    with ibpy.open("rxe0") as usual, ibpy.open("rxe0:1", gid_index=0) as pinned:
        assert new_qp(usual).endpoint.gid == Gid("192.0.2.1")
        a, b = new_qp(pinned), new_qp(usual, gid_index=0)
        join(a, b)
        assert (a.query().sgid_index, b.query().sgid_index, deliver(a, b)) == (0, 0, b"ping")
        with pytest.raises(ibpy.StateError, match="one is IPv4 and the other IPv6"):
            new_qp(pinned).connect(new_qp(usual).endpoint)


def test_peers_of_4096_and_1024_both_take_1024(fabric):
    devices = fabric(
        {"gids": ["192.0.2.1"]}, {"gids": ["192.0.2.2"], "mtu": 1024}, infiniband=False
    )
    a, b = map(new_qp, devices)
    join(a, b)
    data = pattern(1 << 20)
    assert (a.query().path_mtu, b.query().path_mtu) == (1024, 1024)
    assert deliver(a, b, data) == deliver(b, a, data) == data


def test_the_partition_is_matched_on_its_low_15_bits(fabric, sa):
    left, right = fabric(
        {"pkeys": [0xFFFF, 0x0010, 0x8010]}, {"pkeys": [0xFFFF, 0x8020, 0, 0x0010]}
    )
    a, b = new_qp(left, pkey="0x0010"), new_qp(right)
    b.connect(a.endpoint)
    a.connect(b.endpoint)
    assert (a.query().pkey_index, b.query().pkey_index, deliver(a, b)) == (2, 3, b"ping")
    with pytest.raises(ibpy.StateError, match="partition 0x8030.*holds 0xffff, 0x8020, 0x0010$"):
        new_qp(right, pkey=0x8030)


def test_the_sas_path_reaches_the_qp_and_the_address_handle(fabric, sa):
    sa.answer = {"sl": 5, "mtu": 2048, "packet_lifetime": 18}
    left, right = fabric()
    a, b = new_qp(left), new_qp(right)
    join(a, b)
    now = a.query()
    assert (now.sl, now.dlid, now.path_mtu, now.timeout, a.path.sl_source) == (
        5,
        11,
        2048,
        19,
        "sa",
    )
    assert (deliver(a, b), sa.pkeys) == (b"ping", [0xFFFF] * 2)
    c, d = new_qp(left, QPType.UD), new_qp(right, QPType.UD)
    inbox = d.pd.alloc(64)
    d.post_recv(inbox)
    c.post_send(b"x", to=d.endpoint)
    (received,) = d.recv_cq.wait(1, 30)
    assert (received.sl, received.slid, received.has_grh) == (5, 10, False)
    assert d.sender_of(received, inbox).ah.path.dlid == 10


def test_without_an_sa_it_warns_once_and_takes_the_default(fabric, sa):
    sa.answer, (left, _) = None, fabric()
    a, b = new_qp(left), new_qp(left)
    with warnings.catch_warnings(record=True, action="always") as caught:
        join(a, b)
    assert [("no subnet administrator" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ]
    assert (a.path.sl_source, deliver(a, b)) == ("default", b"ping")


def test_a_port_that_is_down_fails_at_once_and_works_again_when_up(fabric, sa):
    left, right = fabric({"active": False})
    a, b = new_qp(left), new_qp(right)
    with pytest.raises(ibpy.StateError, match="soft0 port 1 is DOWN, not ACTIVE"):
        a.connect(b.endpoint)
    with SoftFabric.attach() as control, left.events() as events:
        control.port("soft0").configure(active=True)
        assert events.get(30) == ibpy.Event(ibpy.EventType.PORT_ACTIVE, port=1)
    join(a, b)
    assert deliver(a, b) == b"ping"


def test_a_partition_is_never_crossed_in_silence(fabric, sa):
    device, _ = fabric({"pkeys": [0xFFFF, 0x8010, 0x8020]})
    pd, cq = device.alloc_pd(), device.create_cq(64)
    usual, tenant, reliable = (
        pd.create_qp(kind, send_cq=cq, recv_cq=cq, pkey=pkey)
        for kind, pkey in ((QPType.UD, None), (QPType.UD, 0x8010), (QPType.RC, 0x8010))
    )
    for sender, receiver in (usual, tenant), (tenant, usual):
        with pytest.raises(ibpy.InvalidArgument, match="the same (create_qp.)?pkey="):
            sender.post_send(b"lost", to=receiver.endpoint)
    with pytest.raises(ibpy.InvalidArgument, match="in partition 0x8020, but .* 0x8010"):
        reliable.connect(replace(reliable.endpoint, pkey=0x8020))
    with pytest.raises(ibpy.InvalidArgument, match="made for partition 0x8010"):
        reliable.connect(reliable.endpoint, path=usual.destination(usual.endpoint).ah.path)


def test_a_datagram_follows_a_new_path_and_keeps_it_while_the_sa_is_silent(fabric, sa):
    left, _ = fabric()
    qp, seen = new_qp(left, QPType.UD), []
    for sa.answer in {"sl": 3}, {"sl": 3}, {"sl": 7}, None:
        resolver.generation += 1
        seen.append(qp.destination(qp.endpoint))
        qp.destination(qp.endpoint)
    assert (len(sa.pkeys), resolver._warned) == (4, set())
    assert [destination.ah.path.sl for destination in seen] == [3, 3, 7, 7]
    assert seen[0] is seen[1]


def test_after_a_change_a_post_keeps_the_old_path_until_the_new_one_is_known(fabric, sa):
    sa.answer, (left, _) = {"sl": 3}, fabric()
    qp = new_qp(left, QPType.UD)
    assert qp._destination_for_post(qp.endpoint).ah.path.sl == 3
    sa.answer = {"sl": 7}
    resolver.generation += 1
    assert qp._destination_for_post(qp.endpoint).ah.path.sl == 3
    eventually(lambda: qp._destination_for_post(qp.endpoint).ah.path.sl == 7)
    assert len(sa.pkeys) == 2


def test_a_given_sl_needs_no_warning_about_the_sa(fabric, sa):
    sa.answer, (left, _) = None, fabric()
    qp = new_qp(left)
    with warnings.catch_warnings(action="error"):
        qp.connect(qp.endpoint, sl=1)
    assert qp.path.sl == 1


def test_a_refused_connect_forgets_its_gid_index():
    with ibpy.open("soft0") as device:
        qp = new_qp(device)
        before = qp.endpoint
        with pytest.raises(ibpy.StateError):
            qp.connect(before, gid_index=0)
        assert qp.endpoint == before


def test_the_environment_gives_the_defaults_and_a_caller_overrides_them(fabric, sa, monkeypatch):
    for name, value in {"TRAFFIC_CLASS": "8", "SL": "0x3", "PKEY": "8010"}.items():
        monkeypatch.setenv(f"IBPY_{name}", value)
    device, _ = fabric({"pkeys": [0xFFFF, 0x8010]})
    usual, own, datagram = new_qp(device), new_qp(device, pkey=0xFFFF), new_qp(device, QPType.UD)
    usual.connect(usual.endpoint)
    own.connect(own.endpoint, sl=0, traffic_class=0)
    paths = usual.path, datagram._destination_for_post(datagram.endpoint).ah.path, own.path
    assert [(path.pkey, path.sl, path.traffic_class) for path in paths] == [
        (0x8010, 3, 8),
        (0x8010, 3, 8),
        (0xFFFF, 0, 0),
    ]


def test_the_environments_gid_index_is_used_and_its_partition_only_on_infiniband(monkeypatch):
    monkeypatch.setenv("IBPY_GID_INDEX", "0")
    monkeypatch.setenv("IBPY_PKEY", "0x8010")
    with ibpy.open("soft0") as usual, ibpy.open("soft0", gid_index=1) as own:
        assert [new_qp(each).endpoint.gid.ip.version for each in (usual, own)] == [6, 4]


@pytest.mark.parametrize(
    ("name", "value"),
    [("GID_INDEX", "7"), ("GID_INDEX", "x"), ("SL", "16"), ("TRAFFIC_CLASS", "-1"), ("PKEY", "0")],
)
def test_a_bad_default_is_named(monkeypatch, name, value):
    monkeypatch.setenv(f"IBPY_{name}", value)
    with pytest.raises(ibpy.Error, match=f"IBPY_{name}"), ibpy.open("soft0") as device:  # noqa: PT012
        qp = new_qp(device)
        qp.connect(qp.endpoint)
