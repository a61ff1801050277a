import errno
import os
import resource

import pytest

import ibpy
from ibpy import Access, Feature, QPState, QPType
from ibpy.lab._loopback import connected, own_queues
from ibpy.verbs._shim import ffi
from tests.processes import in_fork


@pytest.fixture
def qp(rdma_device):
    cq = rdma_device.create_cq(8)
    return rdma_device.alloc_pd().create_qp(QPType.RC, send_cq=cq, recv_cq=cq)


def under_memlock(limit, attempt):
    def child():
        with ibpy.open() as device:
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
            if os.getuid() == 0:
                os.setuid(65534)  # root is exempt
            with pytest.raises(ibpy.VerbsError) as raised:
                attempt(device)
        return raised.value

    return in_fork(child)


@pytest.mark.rdma("real")
def test_the_memlock_limit_is_named_with_the_size_and_the_fix(rdma_device):
    error = under_memlock(65536, lambda device: device.alloc_pd().alloc("1MiB"))
    assert error.errno == errno.ENOMEM
    assert all(part in str(error) for part in ("needs 1 MiB", "limit is 64 KiB", "ulimit -l"))


def test_a_cq_that_exceeds_the_memlock_limit_says_so_too(rdma_device):
    """Software devices do not lock a CQ's memory, so a stand-in refuses as hardware does."""

    def refuse(*_):
        ffi.errno = errno.ENOMEM
        return ffi.NULL

    def attempt(device):
        device._library.ibv_create_cq = refuse
        device.create_cq(4096)

    assert "needs 256 KiB of locked memory, and this process's memlock limit is 64 KiB" in str(
        under_memlock(65536, attempt)
    )


@pytest.mark.guest
def test_a_post_that_returns_minus_one_is_explained_by_errno():
    with ibpy.open("siw0") as siw, connected(own_queues(siw), own_queues(siw)) as (a, b):
        source = b.pd.alloc(8, ibpy.Access.REMOTE_READ)
        with pytest.raises(ibpy.VerbsError) as raised:
            a.post_read(a.pd.alloc(8), source.remote, fence=True)
    assert raised.value.errno == errno.EINVAL


@pytest.mark.parametrize(("returned", "left_in_errno"), [(16, 0), (16, 2), (-16, 2), (-1, 16)])
def test_the_code_that_a_verb_returns_beats_a_stale_errno(qp, monkeypatch, returned, left_in_errno):
    def fail(*_):
        ffi.errno = left_in_errno
        return returned

    with monkeypatch.context() as patch:
        patch.setattr(qp._library, "ibv_query_qp", fail)
        with pytest.raises(OSError, match=f"ibv_query_qp failed on {qp}") as raised:
            qp.query()
    assert raised.value.errno == errno.EBUSY


def test_a_size_beyond_the_device_names_parameter_value_and_maximum(rdma_device, qp):
    limits, queues = rdma_device.limits, {"send_cq": qp.send_cq, "recv_cq": qp.recv_cq}
    cases = [
        ("size", limits.max_cqe, rdma_device.create_cq),
        ("max_wr", limits.max_srq_wr, qp.pd.create_srq),
    ]
    for name in "max_send_wr", "max_recv_wr", "max_send_sge", "max_recv_sge":
        most = limits.max_sge if "sge" in name else limits.max_qp_wr
        cases.append((name, most, lambda **size: qp.pd.create_qp(QPType.RC, **queues, **size)))
    for name, most, make in cases:
        with pytest.raises(ibpy.InvalidArgument, match=f"{name} is {most + 1}, .* at most {most}$"):
            make(**{name: most + 1})
    with pytest.raises(ibpy.InvalidArgument, match="max_inline_data is 70000, .* most") as raised:
        qp.pd.create_qp(QPType.RC, **queues, max_inline_data=70000)
    most = int(str(raised.value).split()[-1])
    qp.pd.create_qp(QPType.RC, **queues, max_inline_data=most)
    with pytest.raises(ibpy.InvalidArgument, match=f"at most {most}$"):
        qp.pd.create_qp(QPType.RC, **queues, max_inline_data=most + 1)


@pytest.mark.rdma("direct_connect")
def test_a_failed_transition_of_a_connected_qp_names_its_peer(qp):
    qp.connect(qp.endpoint)
    with pytest.raises(ibpy.TransitionError, match=f"peer QP {qp.qp_num:#x} at {qp.endpoint.gid}"):
        qp.modify(QPState.RTS, qkey=1)


@pytest.mark.rdma("direct_connect")
def test_a_failed_transition_names_states_port_gid_mtu_peer_and_cause(rdma_device, qp):
    me = qp.endpoint
    path = ibpy.Path(dgid=me.gid, dlid=me.lid)
    with pytest.raises(ibpy.TransitionError) as raised:
        qp.modify(QPState.RTR, path=path, path_mtu=512, dest_qp_num=0x77, qkey=1)
    assert raised.value.errno == errno.EINVAL
    for part in (
        f"{qp} cannot go from INIT to RTR", f"port {rdma_device.port.number} is ACTIVE",
        f"{me.gid} (", "MTU 512", f"peer QP 0x77 at {me.gid}",
        "needs max_dest_rd_atomic, min_rnr_timer, rq_psn and does not take qkey",
    ):  # fmt: skip
        assert part in str(raised.value)
    with pytest.raises(
        ibpy.TransitionError, match="from INIT it can go only to INIT, RTR, RESET, ERR"
    ):
        qp.modify(QPState.RTS)
    with pytest.raises(TypeError, match="no attribute 'retry_count'.*retry_cnt"):
        qp.modify(retry_count=1)
    assert qp.state == QPState.INIT


@pytest.mark.guest
def test_a_peer_that_does_not_answer_arp_is_named():
    with ibpy.open("rxe0") as device, device.create_cq(2) as cq:
        qp = device.alloc_pd().create_qp(QPType.RC, send_cq=cq, recv_cq=cq)
        with pytest.raises(ibpy.TransitionError, match="at ::ffff:192.0.2.99.*does not answer ARP"):
            qp.connect(ibpy.Endpoint(gid="192.0.2.99", qp_num=17))


def test_a_send_before_connecting_names_the_state(qp):
    with pytest.raises(ibpy.StateError, match="cannot send in state INIT; connect it"):
        qp.post_send(b"x")


def test_each_feature_works_or_is_not_supported_as_announced(rdma_device, rc):
    a, b = rc
    pd, cq, word = a.pd, rdma_device.create_cq(8), b.pd.alloc(8, Access.REMOTE_WRITE)
    uses = {
        Feature.RC: lambda: pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq),
        Feature.CQ_EVENTS: cq.arm,
        Feature.UC: lambda: pd.create_qp(QPType.UC, send_cq=cq, recv_cq=cq),
        Feature.UD: lambda: pd.create_qp(QPType.UD, send_cq=cq, recv_cq=cq),
        Feature.DIRECT_CONNECT: lambda: pd.create_qp(QPType.RC, send_cq=cq, recv_cq=cq).connect(
            b.endpoint
        ),
        Feature.ATOMICS: lambda: a.post_fetch_add(pd.alloc(8), word.remote, 1),
        Feature.IMMEDIATE: lambda: a.post_send(b"", immediate=1),
        Feature.SRQ: lambda: pd.create_srq(1),
        Feature.MULTICAST: lambda: rdma_device.require(Feature.MULTICAST),
        Feature.MEMORY_WINDOWS: pd.alloc_window,
        Feature.CQ_RESIZE: lambda: cq.resize(16),
        Feature.CQ_MODERATION: lambda: cq.moderate(1, 1),
        Feature.TIMESTAMPS: lambda: rdma_device.create_cq(1, timestamps=True),
        Feature.ON_DEMAND_PAGING: lambda: pd.alloc(1, Access.ON_DEMAND),
        Feature.IMPLICIT_ODP: lambda: pd.register_address(0, 2**64 - 1),
        Feature.DMABUF: lambda: pd.register_dmabuf(0, 4096),
    }
    assert set(uses) == set(Feature)
    for feature, use in uses.items():
        if not rdma_device.supports(feature):
            with pytest.raises(ibpy.NotSupported) as raised:
                use()
            assert raised.value.strerror == f"{feature.value}: not supported by {rdma_device.name}"
        elif feature != Feature.DMABUF:  # which needs a real one
            use()


def test_parts_from_two_opens_do_not_mix(rdma_device, qp):
    with ibpy.open(rdma_device.name) as other:
        with pytest.raises(ibpy.InvalidArgument, match="one call of ibpy.open"):
            qp.pd.create_qp(QPType.RC, send_cq=other.create_cq(1), recv_cq=qp.recv_cq)
        with pytest.raises(ibpy.InvalidArgument, match="not made from this handle"):
            rdma_device.create_cq(1, channel=other.create_channel())
    with pytest.raises(TypeError, match="recv_cq must be an ibpy.CompletionQueue, not None"):
        qp.pd.create_qp(QPType.RC, send_cq=qp.send_cq, recv_cq=None)
