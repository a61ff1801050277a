"""The engine's counters against those that the embedded device keeps for itself."""

import pytest

import ibpy
from ibpy.completion import LAYOUTS, STRATEGIES
from ibpy.lab.soft import SoftFabric
from tests.completion.rig import End, exchange


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_counters_agree_with_the_device(layout, strategy):
    with (
        SoftFabric.create() as fabric,
        fabric.activated(),
        ibpy.open("soft0") as first,
        ibpy.open("soft1") as second,
    ):
        a, b = (End(device, layout=layout, strategy=strategy) for device in (first, second))
        with a.engine, b.engine:
            a.qp.connect(b.qp.endpoint)
            b.qp.connect(a.qp.endpoint)
            a.engine.start()
            b.engine.start()
            exchange(a, b, 500)
            a.engine.stop()
            b.engine.stop()
            ours, theirs = a.engine.counters(), fabric.port("soft0").counters()
            channels = {a.engine.send_cq.channel, a.engine.recv_cq.channel}
            untaken = sum(channel.poll() is not None for channel in channels)
    assert ours.polls == theirs["cq_polls"]
    assert ours.empty_polls == theirs["cq_empty_polls"]
    assert ours.arms == theirs["cq_arms"]
    assert ours.completions == theirs["completions"] > 500
    assert ours.interrupts + untaken == theirs["cq_events"]
