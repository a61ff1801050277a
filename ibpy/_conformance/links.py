"""Connected queue pairs with chosen options, and the few steps that most verbs tests share."""

import random
from contextlib import ExitStack, contextmanager

import pytest

from ibpy import Access, NotSupported, QPType
from ibpy.lab._loopback import connected, own_queues
from ibpy.testing._needs import skip_unless

PATIENCE = 30
GRH = 40
EVERY_RIGHT = Access.LOCAL_WRITE | Access.REMOTE_WRITE | Access.REMOTE_READ


@pytest.fixture
def link(rdma_device):
    """link(kind, a={...}, b={...}, **options of both) gives two QPs that share nothing."""
    with ExitStack() as stack:

        def make(kind=QPType.RC, a=(), b=(), **both):
            skip_unless(rdma_device, [kind])
            ends = (own_queues(rdma_device) | both | dict(own) for own in (a, b))
            return stack.enter_context(connected(*ends, kind))

        yield make


@pytest.fixture
def rc(link):
    return link()


@pytest.fixture
def uc(link):
    return link(QPType.UC)


@pytest.fixture
def ud(link):
    return link(QPType.UD)


@contextmanager
def skipped_if_lacking():
    """For what a device can lack that is no `Feature`."""
    try:
        yield
    except NotSupported as error:
        pytest.skip(f"the device lacks it: {error.strerror}")


def pattern(length, seed=0):
    return random.Random(seed).randbytes(length)


def filled(qp, data, access=Access.LOCAL_WRITE):
    return qp.pd.register(bytearray(data), access)


def one(cq):
    return cq.wait(1, PATIENCE)[0]


def failure(cq, patience=PATIENCE):
    """The status of the next completion."""
    return cq.wait(1, patience, check=False)[0].status


def deliver(a, b, data=b"ping"):
    """Sends from a to b and returns what arrived. It also proves that earlier writes landed."""
    inbox = b.pd.alloc(len(data) + 1)
    b.post_recv(inbox)
    a.post_send(data)
    one(a.send_cq)
    return bytes(inbox.view[: one(b.recv_cq).byte_len])


def next_event(events, event_type, patience=PATIENCE):
    while (event := events.get(patience)).type != event_type:
        pass
    return event
