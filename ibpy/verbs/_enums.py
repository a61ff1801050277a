"""The constants of libibverbs, under their C names less the prefix. Its ABI fixes the values."""

from enum import Enum, IntEnum, IntFlag


class _Named(IntEnum):
    def __str__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return format(self.value if spec[-1:] in ("d", "x") else self.name, spec)


class Access(IntFlag):
    """What the device may do to memory, beyond reading it for local sends."""

    LOCAL_WRITE = 1
    REMOTE_WRITE = 2
    REMOTE_READ = 4
    REMOTE_ATOMIC = 8
    MW_BIND = 16
    ZERO_BASED = 32
    ON_DEMAND = 64
    HUGETLB = 128
    RELAXED_ORDERING = 1 << 20


class Feature(Enum):
    """What only some devices have. See `Device.supports`."""

    RC = "reliable connected (RC) queue pairs"
    UC = "unreliable connected (UC) queue pairs"
    UD = "unreliable datagram (UD) queue pairs"
    DIRECT_CONNECT = "connecting without a connection manager (use ibpy.cm)"
    ATOMICS = "atomic operations"
    IMMEDIATE = "immediate data"
    SRQ = "shared receive queues"
    MULTICAST = "multicast"
    MEMORY_WINDOWS = "memory windows"
    CQ_EVENTS = "completion events"
    CQ_RESIZE = "resizing a CQ"
    CQ_MODERATION = "CQ moderation"
    TIMESTAMPS = "completion timestamps"
    ON_DEMAND_PAGING = "on-demand paging"
    IMPLICIT_ODP = "implicit on-demand paging"
    DMABUF = "dma-buf registration"


class Transport(_Named):
    """IB covers RoCE too; `LinkLayer` tells the two apart."""

    UNKNOWN = -1
    IB = 0
    IWARP = 1
    USNIC = 2
    USNIC_UDP = 3
    UNSPECIFIED = 4


class LinkLayer(_Named):
    """What a port is wired to."""

    INFINIBAND = 1
    ETHERNET = 2


class PortState(_Named):
    """Only an ACTIVE port carries data."""

    NOP = 0
    DOWN = 1
    INIT = 2
    ARMED = 3
    ACTIVE = 4
    ACTIVE_DEFER = 5


class GidType(_Named):
    """The framing that goes with a GID. Only RoCE v2 can be routed."""

    IB = 0
    ROCE_V1 = 1
    ROCE_V2 = 2


class QPType(_Named):
    """Reliable connected, unreliable connected, or unreliable datagram."""

    RC = 2
    UC = 3
    UD = 4


class QPState(_Named):
    """Receives can be posted from INIT on, and sends from RTS on."""

    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    SQD = 4
    SQE = 5
    ERR = 6
    UNKNOWN = 7


class Opcode(_Named):
    """The kind of request that a completion is for."""

    SEND = 0
    RDMA_WRITE = 1
    RDMA_READ = 2
    COMP_SWAP = 3
    FETCH_ADD = 4
    BIND_MW = 5
    LOCAL_INV = 6
    RECV = 128
    RECV_RDMA_WITH_IMM = 129


class WorkOpcode(IntEnum):
    """`enum ibv_wr_opcode`: the same requests as they are posted."""

    RDMA_WRITE = 0
    RDMA_WRITE_WITH_IMM = 1
    SEND = 2
    SEND_WITH_IMM = 3
    RDMA_READ = 4
    ATOMIC_CMP_AND_SWP = 5
    ATOMIC_FETCH_AND_ADD = 6
    LOCAL_INV = 7
    BIND_MW = 8
    SEND_WITH_INV = 9


class Status(_Named):
    """How a request ended."""

    SUCCESS = 0
    LOC_LEN_ERR = 1
    LOC_QP_OP_ERR = 2
    LOC_EEC_OP_ERR = 3
    LOC_PROT_ERR = 4
    WR_FLUSH_ERR = 5
    MW_BIND_ERR = 6
    BAD_RESP_ERR = 7
    LOC_ACCESS_ERR = 8
    REM_INV_REQ_ERR = 9
    REM_ACCESS_ERR = 10
    REM_OP_ERR = 11
    RETRY_EXC_ERR = 12
    RNR_RETRY_EXC_ERR = 13
    LOC_RDD_VIOL_ERR = 14
    REM_INV_RD_REQ_ERR = 15
    REM_ABORT_ERR = 16
    INV_EECN_ERR = 17
    INV_EEC_STATE_ERR = 18
    FATAL_ERR = 19
    RESP_TIMEOUT_ERR = 20
    GENERAL_ERR = 21


class EventType(_Named):
    """What an asynchronous event reports."""

    CQ_ERR = 0
    QP_FATAL = 1
    QP_REQ_ERR = 2
    QP_ACCESS_ERR = 3
    COMM_EST = 4
    SQ_DRAINED = 5
    PATH_MIG = 6
    PATH_MIG_ERR = 7
    DEVICE_FATAL = 8
    PORT_ACTIVE = 9
    PORT_ERR = 10
    LID_CHANGE = 11
    PKEY_CHANGE = 12
    SM_CHANGE = 13
    SRQ_ERR = 14
    SRQ_LIMIT_REACHED = 15
    QP_LAST_WQE_REACHED = 16
    CLIENT_REREGISTER = 17
    GID_CHANGE = 18


def _by_code(members: type[IntEnum], other: object) -> tuple[object, ...]:
    known = {member.value: member for member in members}
    return tuple(known.get(code, other) for code in range(256))


# The ring indexes these, so that reading `wc.status` costs no Python call.
OPCODE_BY_CODE = _by_code(Opcode, None)
STATUS_BY_CODE = _by_code(Status, Status.GENERAL_ERR)
