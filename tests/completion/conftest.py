from contextlib import ExitStack

import pytest

from tests.completion.rig import End


@pytest.fixture
def connect(rdma_device):
    """Makes two connected ends with the same options, and starts their engines unless told not."""
    with ExitStack() as stack:

        def connected(start=True, **options):
            a, b = ends = [End(rdma_device, **options) for _ in "ab"]
            for end in ends:
                stack.enter_context(end.engine)
            for end, peer in (a, b), (b, a):
                stack.callback(end.engine.stop)  # both, before either queue pair goes
                end.qp.connect(peer.qp.endpoint, min_rnr_timer=1)
            for end in ends if start else ():
                end.engine.start()
            return ends

        yield connected
