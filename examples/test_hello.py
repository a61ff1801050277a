"""Run with `pytest`, or on real rxe and siw with `ibpy lab run --on vm -- pytest`."""

from ibpy.testing import Pair


def test_hello(rc_pair: Pair) -> None:
    a, b = rc_pair
    inbox = b.pd.alloc(64)
    b.qp.post_recv(inbox)
    a.qp.post_send(b"hello")
    (done,) = b.recv_cq.wait(1, timeout=10)
    assert bytes(inbox.view[: done.byte_len]) == b"hello"
