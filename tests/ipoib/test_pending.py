from ibpy.ipoib import _pending
from ibpy.ipoib._errors import Drop
from ibpy.ipoib._pending import Pending


class Packets:
    """Packets that wait for each of their keys in turn, and what became of them."""

    def __init__(self):
        self.pending, self.sent, self.dropped = Pending(), [], []

    def start(self, name, *keys, size=1):
        self.pending.start(self._forward(name, keys), size)

    async def _forward(self, name, keys):
        try:
            for key in keys:
                await self.pending.wait(key)
        except Drop as drop:
            self.dropped.append((name, drop.reason, drop.unreachable))
        else:
            self.sent.append(name)


def test_packets_keep_their_order_through_every_wait_and_one_key_has_a_limit():
    packets = Packets()
    for number in range(_pending.MAX_PER_KEY + 1):
        packets.start(number, "neighbour", "path")
    packets.pending.wake("neighbour")
    assert packets.sent == []
    packets.pending.wake("path")
    assert (packets.sent, len(packets.pending)) == (list(range(_pending.MAX_PER_KEY)), 0)
    assert packets.dropped == [(_pending.MAX_PER_KEY, "pending_queue_full", False)]


def test_a_failed_look_up_earns_an_icmp_error_but_a_restart_does_not():
    packets = Packets()
    packets.start(1, "a"), packets.start(2, "b")
    packets.pending.drop("a", "no_path")
    packets.pending.drop_all("no_carrier")
    assert packets.dropped == [(1, "no_path", True), (2, "no_carrier", False)]


def test_a_flood_leaves_room_for_others_and_gives_back_what_it_took():
    packets = Packets()
    for _ in range(2):
        for key in ["flood"] * 99 + ["other"]:
            packets.start(key, key, size=2**16)
        packets.pending.wake("flood"), packets.pending.wake("other")
    assert packets.sent == 2 * (["flood"] * (_pending.MAX_BYTES >> 17) + ["other"])


def test_many_keys_have_a_limit():
    packets = Packets()
    for key in range(2 * _pending.MAX_PACKETS):
        packets.start(key, key)
    assert len(packets.pending) == len(packets.dropped) == _pending.MAX_PACKETS
