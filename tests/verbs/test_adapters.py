"""Where real adapters differ from rxe. Each test runs on the profile of one that does."""

import mmap
import os
from contextlib import ExitStack
from dataclasses import replace

import pytest

import ibpy
from ibpy import Access, Feature, Path, QPState, QPType, Status
from ibpy._conformance.links import EVERY_RIGHT, GRH, PATIENCE, deliver, filled, one
from ibpy._conformance.waiting import eventually
from ibpy.lab._internal import ADAPTERS, connected, own_queues
from ibpy.lab.faults import Faults
from ibpy.lab.soft import PortSpec, SoftFabric

pytestmark = pytest.mark.filterwarnings("ignore:.*SL 0")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def like(stack):
    def open_device(adapter, ports=2):
        stack.enter_context(stack.enter_context(SoftFabric.create(ports, like=adapter)).activated())
        return stack.enter_context(ibpy.open("soft0"))

    return open_device


@pytest.fixture
def pair(stack):
    def connect(device, kind=QPType.RC, a=(), b=()):
        ends = own_queues(device) | dict(a), own_queues(device) | dict(b)
        return stack.enter_context(connected(*ends, kind))

    return connect


@pytest.fixture
def dmabuf():
    """A file, which a profile takes for a dma-buf, and its bytes."""
    with os.fdopen(os.memfd_create("dmabuf"), "wb") as file:
        file.truncate(8192)
        with mmap.mmap(file.fileno(), 0) as memory:
            yield file.fileno(), memory


def new_qp(device, kind=QPType.RC, **options):
    cq = device.create_cq(8)
    return device.alloc_pd().create_qp(kind, send_cq=cq, recv_cq=cq, **options)


@pytest.mark.parametrize("shared", [False, True])
def test_mlx5_is_not_left_to_copy_a_receive_to_a_foreign_address(like, pair, dmabuf, shared):
    pd = like("mlx5-roce").alloc_pd()
    srq = pd.create_srq(4) if shared else None
    _, b = pair(pd.device, b={"pd": pd, "srq": srq})
    zero_based = pd.alloc(64, Access.LOCAL_WRITE | Access.ZERO_BASED)
    for local in zero_based, pd.register_dmabuf(dmabuf[0], 64)[8:], [zero_based]:
        with pytest.raises(ibpy.ProtectionError, match="MLX5_SCATTER_TO_CQE=0"):
            (srq or b).post_recv(local)
        with pytest.raises(ibpy.ProtectionError, match="MLX5_SCATTER_TO_CQE=0"):
            (srq or b).recv_batch([local])


@pytest.mark.parametrize(("adapter", "setting"), [("mlx5-roce", "0"), ("bnxt-re", "1")])
def test_a_dmabuf_takes_receives_otherwise(like, pair, dmabuf, monkeypatch, adapter, setting):
    monkeypatch.setenv("MLX5_SCATTER_TO_CQE", setting)
    (a, b), (fd, memory) = pair(like(adapter)), dmabuf
    b.post_recv(b.pd.register_dmabuf(fd, 64, offset=4100))
    a.post_send(b"short")
    assert (one(b.recv_cq).byte_len, memory[4100:4105]) == (5, b"short")


def test_a_dmabuf_is_aimed_at_by_its_iova(like, pair, dmabuf):
    (a, b), (fd, memory) = pair(like("mlx5-roce")), dmabuf
    region = b.pd.register_dmabuf(fd, 64, EVERY_RIGHT, offset=4100, iova=0x7000_0004)
    a.post_write(b"there", region.remote[3:])
    one(a.send_cq)
    assert (region.remote.address, memory[4103:4108]) == (0x7000_0004, b"there")
    with pytest.raises(ibpy.InvalidArgument, match="same place in a page"):
        b.pd.register_dmabuf(fd, 64, offset=4100, iova=0x7000_0000)


def test_mlx5_names_the_depth_that_its_send_queue_can_have(like):
    device = like("mlx5-roce")
    with pytest.raises(ibpy.InvalidArgument, match=r"max_send_wr is 8193.*at most 8192"):
        new_qp(device, max_send_wr=8193)
    with pytest.raises(ibpy.InvalidArgument, match=r"max_inline_data is 64.*at most 60"):
        new_qp(device, max_send_wr=6554, max_inline_data=64)
    assert new_qp(device, max_send_wr=6553).max_inline_data == 64
    assert new_qp(device, max_send_wr=8192).max_inline_data == 32


def test_mlx5_says_that_it_cannot_drain_a_send_queue(like, pair):
    a, b = pair(like("mlx5-roce"))
    with pytest.raises(ibpy.NotSupported, match="RTS to SQD") as raised:
        a.modify(QPState.SQD)
    assert isinstance(raised.value, ibpy.TransitionError)
    assert deliver(a, b) == b"ping"


def test_mlx4_gives_timestamps_without_the_sender(like, pair):
    device = like("mlx4-ib")
    a, b = pair(device, QPType.UD, b={"recv_cq": device.create_cq(8, timestamps=True)})
    b.post_recv(inbox := b.pd.alloc(64))
    a.post_send(b"when?")
    received = one(b.recv_cq)
    assert (received.timestamp > 0, received.src_qp, received.slid) == (True, a.qp_num, 0)
    with pytest.raises(ibpy.NotSupported, match="who sent"):
        b.sender_of(received, inbox)


@pytest.mark.parametrize("adapter", ["hfi1", "mana"])
def test_a_short_buffer_arrives_where_nothing_goes_inline(like, pair, adapter):
    a, b = pair(like(adapter))
    assert (deliver(a, b, b"short"), a.max_inline_data) == (b"short", 0)
    with pytest.raises(ibpy.InvalidArgument, match="max_inline_data is 8.*at most 0"):
        new_qp(a.pd.device, max_inline_data=8)


def test_a_send_or_write_reports_its_own_length(like, pair):
    a, b = pair(like("mlx5-roce"))
    b.recv_batch([inbox := b.pd.alloc(8, EVERY_RIGHT)] * 3).post()
    a.batch([b"1", b"22", b"333"]).post()
    a.post_write(b"4444", inbox.remote)
    b.recv_cq.wait(3, PATIENCE)
    first = a.send_cq.poll(2)  # the ring has a shorter way for a poll of plain sends
    done = first + a.send_cq.wait(4 - len(first), PATIENCE)
    assert [wc.byte_len for wc in done] == [1, 2, 3, 4]


@pytest.mark.parametrize(("adapter", "kind"), [("irdma-roce", QPType.UD), ("bnxt-re", QPType.RC)])
def test_undefined_fields_of_a_receive_are_zero(like, pair, adapter, kind):
    a, b = pair(like(adapter), kind)
    b.post_recv(b.pd.alloc(64))
    a.post_send(b"x")
    wc = one(b.recv_cq)
    sender = a.qp_num if kind == QPType.UD else 0
    assert (wc.sl, wc.slid, wc.pkey_index, wc.src_qp) == (0, 0, 0, sender)


@pytest.mark.parametrize(
    ("adapter", "lacked"),
    [
        ("bnxt-re", {"UC", "MULTICAST", "MEMORY_WINDOWS"}),
        ("mana", {"UC", "UD", "MULTICAST", "MEMORY_WINDOWS"}),
        ("irdma-iwarp", {"UC", "UD", "MULTICAST", "MEMORY_WINDOWS"}),
        ("efa", {"RC", "UC", "MULTICAST", "MEMORY_WINDOWS", "CQ_EVENTS"}),
    ],
)
def test_a_device_tells_what_it_lacks_however_it_refuses(like, adapter, lacked):
    device = like(adapter)
    asked = "RC", "UC", "UD", "MULTICAST", "MEMORY_WINDOWS", "CQ_EVENTS"
    assert {name for name in asked if not device.supports(Feature[name])} == lacked
    with pytest.raises(ibpy.NotSupported, match=r"\(UC\)"):
        new_qp(device, QPType.UC)


def test_mana_connects_and_fails_without_being_queried(like, pair):
    a, b = pair(like("mana"))
    assert (deliver(a, b), a.state) == (b"ping", QPState.RTS)
    with pytest.raises(ibpy.NotSupported, match="ibv_query_qp"):
        a.query()
    a.post_write(b"x", b.pd.alloc(1).remote)
    eventually(lambda: a.state == b.state == QPState.ERR)


@pytest.mark.parametrize(("adapter", "kind"), [("mana", QPType.RC), ("efa", QPType.UD)])
def test_a_post_to_a_failed_qp_is_flushed_though_the_device_refuses_it(like, pair, adapter, kind):
    a, _ = pair(like(adapter), kind)
    a.modify(QPState.ERR)
    a.post_send(b"late")
    a.post_recv(a.pd.alloc(64))
    flushed = [cq.wait(1, PATIENCE, check=False)[0] for cq in (a.send_cq, a.recv_cq)]
    assert [wc.status for wc in flushed] == [Status.WR_FLUSH_ERR] * 2


def test_efa_carries_datagrams_with_no_channel_and_a_narrow_query(like, pair):
    a, b = pair(like("efa"), QPType.UD)
    b.recv_batch([inbox := b.pd.alloc(64)] * 2).post()
    a.post_send(b"first", signaled=False)
    a.post_send(b"again", wr_id=2)
    b.recv_cq.wait(2, PATIENCE)
    assert (one(a.send_cq).wr_id, inbox.view[GRH : GRH + 5]) == (2, b"again")
    assert (a.query().state, a.query().qkey) == (QPState.RTS, a.endpoint.qkey)
    with pytest.raises(ibpy.NotSupported, match="completion events"):
        a.send_cq.arm()


@pytest.mark.parametrize("adapter", ["mlx4-ib", "mlx5-roce"])
def test_an_empty_piece_of_a_receive_takes_nothing(like, pair, adapter):
    pd = like(adapter).alloc_pd()
    srq = pd.create_srq(4, max_sge=2) if adapter == "mlx5-roce" else None
    a, b = pair(pd.device, b={"pd": pd, "srq": srq})
    inbox = filled(b, b"." * 200)
    (srq or b).post_recv([inbox[:0], inbox[100:]])
    a.post_send(b"x" * 100)
    assert (one(b.recv_cq).byte_len, inbox.view) == (100, b"." * 100 + b"x" * 100)


@pytest.mark.parametrize("ending", ["close", "reset"])
def test_an_srq_gets_back_the_receive_that_a_qp_was_filling(like, pair, stack, ending):
    pd = like("mlx5-roce").alloc_pd()
    srq = pd.create_srq(4)
    a, b = pair(pd.device, a={"retry_count": 0}, b={"pd": pd, "srq": srq})
    srq.post_recv(pd.alloc("1MiB"), wr_id=7)
    stack.enter_context(Faults("soft0")).impair(drop=0.05, seed=1, reliable=True)
    a.post_send(bytes(2**20))
    assert a.send_cq.wait(1, PATIENCE, check=False)[0].status == Status.RETRY_EXC_ERR
    getattr(b, ending)()
    assert [(wc.wr_id, wc.status) for wc in b.recv_cq.poll()] == [(7, Status.WR_FLUSH_ERR)]


def way_back(a, b, path):
    """The path of b's answer to a datagram that a sends along `path`, once that has arrived."""
    b.post_recv(question := b.pd.alloc(64))
    a.post_recv(a.pd.alloc(64))
    a.post_send(b"who?", to=a.pd.create_ah(path).to(b.qp_num))
    sender = b.sender_of(one(b.recv_cq), question)
    b.post_send(b"me", to=sender)
    one(a.recv_cq)
    return sender.ah.path


@pytest.mark.parametrize("addresses", [("192.0.2.1", "192.0.2.9"), ("2001:db8::1", "2001:db8::9")])
def test_a_reply_on_roce_leaves_from_the_address_asked_and_in_its_class(like, pair, addresses):
    a, b = pair(like("mlx5-roce", [PortSpec(guid=1, gids=addresses)]), QPType.UD)
    there = Path(sgid=addresses[0], dgid=addresses[1], traffic_class=106, flow_label=0x12345)
    back = way_back(a, b, there)
    assert (back.sgid, back.dgid, back.traffic_class) == (there.dgid, there.sgid, 106)
    assert back.flow_label == (0x12345 if ":" in addresses[0] else 0)  # IPv4 has none


def test_a_reply_on_infiniband_leaves_from_the_lid_asked(like, pair):
    a, b = pair(like("mlx5-ib", [PortSpec(guid=1, lid=8, lmc=2)]), QPType.UD)
    back = way_back(a, b, replace(a.path, slid=9, dlid=11, sl=3))
    assert (back.slid, back.dlid, back.sl) == (11, 9, 3)


def test_an_xdr_port_has_its_rate(like):
    assert like("mlx5-ib").port.query().rate_gbps == 800


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_profile_shows_in_the_limits_and_names_its_sources(like, adapter):
    limits, profile = like(adapter).limits, ADAPTERS[adapter]
    shown = {name: value for name, value in profile.limits.items() if hasattr(limits, name)}
    assert {name: getattr(limits, name) for name in shown} == shown
    assert all(source.split()[0].endswith(".c") for source in profile.traits.values())


def test_a_profile_is_named_in_any_ordinary_spelling_or_refused():
    assert PortSpec(guid=1, like="BNXT_RE") == PortSpec(guid=1, like="bnxt-re", infiniband=False)
    with pytest.raises(ibpy.InvalidArgument, match="'mlx9'; choose from mlx5-roce"):
        PortSpec(guid=1, like="mlx9")
