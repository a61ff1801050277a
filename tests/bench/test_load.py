"""The load generator must itself notice loss, reordering and damage."""

import socket
from array import array

import pytest

from ibpy.bench import BenchError, _load
from ibpy.bench._nodes.protocol import Counts
from ibpy.bench._workloads.base import RxStats


def datagrams(stream, count, size=100):
    left, right = socket.socketpair(type=socket.SOCK_DGRAM)
    with left, right:
        left.setblocking(False)
        while (sent := _load.send_datagrams(left.fileno(), stream, size, 0.01, 0)) < count:
            for _ in range(sent):
                right.recv(size)
        return [right.recv(size) for _ in range(count)]


def received(packets):
    left, right = socket.socketpair(type=socket.SOCK_DGRAM)
    with left, right:
        for packet in [*packets, b""]:
            left.send(packet)
        stats, counts = RxStats(1), Counts()
        _load.receive_datagrams(right.fileno(), stats.words, 100)
    stats.add_to(counts)
    return counts.packets, counts.payload_bytes, counts.out_of_order


def test_loss_is_not_reordering_and_a_straggler_is_not_counted():
    packets = datagrams(1, 6)
    assert received(packets) == (6, 600, 0)
    assert received(packets[::2] + datagrams(2, 1)) == (3, 300, 0)
    assert received([packets[i] for i in (0, 3, 1, 2, 4)]) == (5, 500, 2)


def test_any_damage_is_noticed():
    first, second = datagrams(1, 2)
    flipped = [first[:i] + bytes([first[i] ^ 1]) + first[i + 1 :] for i in range(100)]
    for packet in *flipped, first[:-1], first + b"x", first[:16] + second[16:], b"runt":
        with pytest.raises(BenchError, match="other bytes than were sent"):
            received([packet])


@pytest.mark.parametrize("spoil", [False, True])
def test_a_stream_of_bytes_is_checked_too(spoil):
    left, right = socket.socketpair()
    with left, right:
        while not (sent := _load.send_bytes(left.fileno(), 1000, 0.05, 200_000)):
            pass
        left.send(b"\0" * 8 * spoil)
        left.shutdown(socket.SHUT_WR)
        stats = RxStats(1)
        assert _load.receive_bytes(right.fileno(), stats.words) == sent + 8 * spoil
    assert sent <= 11_000
    assert bool(stats.words[4]) == spoil


def test_a_ping_without_an_echo_is_no_sample():
    left, right = socket.socketpair(type=socket.SOCK_DGRAM)
    with left, right:
        samples = array("Q", [0])
        assert _load.ping(left.fileno(), RxStats(1).words, 56, 0.2, 100, samples) in (1, 2)
    assert not samples[0]
