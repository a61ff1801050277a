"""Random calls, valid and invalid, with closes and garbage collection in any order."""

import gc
import random
from collections import Counter, defaultdict

import pytest

import ibpy
from ibpy import Access, QPState, QPType
from tests.processes import descriptors, kernel_objects

NONSENSE = [None, -1, 0, 2**64, 1.5, "x", b"", [], [None], object()]


class Walk:
    """Any argument may be stale, closed, from another PD or of the wrong type."""

    def __init__(self, device_name, seed):
        self.name, self.random = device_name, random.Random(seed)
        self.objects = defaultdict(list)
        self.outcomes = Counter()
        self.outstanding, self.completed, self.next_id = set(), 0, 0
        self.steps = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        self.steps += [self.do_send, self.do_receive, self.do_poll, self.do_one_sided] * 4

    def run(self, count):
        for _ in range(count):
            step = self.random.choice(self.steps)
            try:
                made = step()
            except (ibpy.Error, TypeError, IndexError, BufferError) as error:
                self.outcomes[type(error).__name__] += 1
            else:
                self.outcomes["ok"] += 1
                self.keep(made)

    def keep(self, *made):
        for each in made:
            kind = self.objects[type(each)]
            kind.append(each)
            del kind[:-6]

    def any(self, kind):
        candidates = self.objects[kind]
        usable = [each for each in candidates if not getattr(each, "closed", False)]
        return self.random.choice(usable if self.random.random() < 0.9 else candidates)

    def maybe(self, value):
        return self.random.choice(NONSENSE) if self.random.random() < 0.04 else value

    def related(self, kind, attribute, wanted):
        fitting = [
            e for e in self.objects[kind] if getattr(e, attribute) is wanted and not e.closed
        ]
        return (
            self.random.choice(fitting)
            if fitting and self.random.random() < 0.9
            else self.any(kind)
        )

    def piece(self, queue):
        region, start = (
            self.related(ibpy.MemoryRegion, "pd", queue.pd),
            self.random.randrange(0, 64, 8),
        )
        return self.maybe(region[start : start + self.random.choice([0, 8, 8, 8, 100, 5000])])

    def wr_id(self):
        self.next_id += 1
        self.outstanding.add(self.next_id)
        return self.next_id

    def coin(self):
        return self.random.random() < 0.5

    def do_open(self):
        if (
            all(device.closed for device in self.objects[ibpy.Device])
            or self.random.random() < 0.05
        ):
            return ibpy.open(self.name)
        return self.any(ibpy.Device).events()

    def do_pd(self):
        device = self.any(ibpy.Device)
        return device.shared_pd if self.random.random() < 0.8 else device.alloc_pd()

    def do_cq(self):
        device = self.any(ibpy.Device)
        channel = self.any(ibpy.CompletionQueue).channel if self.random.random() < 0.3 else None
        return device.create_cq(self.maybe(self.random.choice([2, 16, 64])), channel=channel)

    def do_region(self):
        access = self.maybe(Access(self.random.choice([0, 1, 7, 31, 31, 31])))
        return self.any(ibpy.ProtectionDomain).register(self.maybe(bytearray(4096)), access)

    def do_srq(self):
        return self.any(ibpy.ProtectionDomain).create_srq(self.maybe(4))

    def do_window(self):
        qp = self.any(ibpy.QueuePair)
        window = qp.pd.alloc_window() if self.coin() else self.any(ibpy.MemoryWindow)
        self.keep(window)
        if self.coin():
            return qp.post_bind(window, self.piece(qp), Access.REMOTE_WRITE, self.wr_id())
        return qp.post_invalidate(window, self.wr_id())

    def do_pair(self):
        pd, kind = (
            self.any(ibpy.ProtectionDomain),
            self.maybe(self.random.choice([*QPType, QPType.RC])),
        )
        cqs = [self.related(ibpy.CompletionQueue, "device", pd.device) for _ in "sr"]
        srq = (
            self.related(ibpy.SharedReceiveQueue, "pd", pd) if self.random.random() < 0.2 else None
        )
        a, b = (
            pd.create_qp(
                kind,
                send_cq=cqs[0],
                recv_cq=self.maybe(cqs[1]),
                srq=srq,
                max_send_wr=4,
                max_recv_wr=4,
            )
            for _ in "ab"
        )
        self.keep(a, b, pd.alloc(4096, Access(31)))
        a.connect(b.endpoint, rnr_retry=1, ack_timeout=12)
        b.connect(self.maybe(a.endpoint), rnr_retry=1, ack_timeout=12)

    def do_state(self):
        qp = self.any(ibpy.QueuePair)
        if self.coin():
            qp.reset()
            qp.connect(qp.endpoint)
        else:
            qp.modify(self.maybe(self.random.choice([QPState.RESET, QPState.RTS, QPState.ERR])))

    def do_receive(self):
        qp = self.any(ibpy.QueuePair)
        (qp.srq or qp).post_recv(self.piece(qp), self.wr_id())

    def do_send(self):
        qp = self.any(ibpy.QueuePair)
        data = self.random.choice([self.piece(qp), b"x" * 5, bytearray(99), [self.piece(qp), b"y"]])
        qp.post_send(data, self.wr_id(), signaled=self.coin(), inline=self.random.random() < 0.1)

    def do_one_sided(self):
        qp = self.any(ibpy.QueuePair)
        remote = self.maybe(self.related(ibpy.MemoryRegion, "pd", qp.pd).remote)
        post, *numbers = self.random.choice(
            [[qp.post_write], [qp.post_read], [qp.post_fetch_add, 1]]
        )
        post(self.piece(qp), remote, *numbers, self.wr_id(), signaled=self.coin())

    def do_batch(self):
        if self.coin():
            return self.any(ibpy.Batch).post()
        qp = self.any(ibpy.QueuePair)
        build = qp.batch if self.coin() else qp.recv_batch
        return build([self.piece(qp), self.piece(qp)], wr_ids=[0, 0])

    def do_poll(self):
        cq = self.any(ibpy.CompletionQueue)
        taken = (
            cq.poll(self.maybe(4))
            if self.coin()
            else cq.wait(self.maybe(2), 0.001, False, spin=self.coin())
        )
        for wc in taken:
            self.completed += 1
            if wc.wr_id:
                assert wc.wr_id in self.outstanding, "a completion came twice, or from nowhere"
                self.outstanding.remove(wc.wr_id)

    def do_events(self):
        cq = self.any(ibpy.CompletionQueue)
        self.random.choice([cq.arm, cq.channel.poll, lambda: cq.resize(self.maybe(32))])()
        self.any(ibpy.EventStream).poll()

    def do_end(self):
        kinds = [kind for kind in self.objects if hasattr(kind, "close") and self.objects[kind]]
        kind, fate = self.random.choice(kinds), self.random.choice(["close", "drop", "cycle"])
        if kind is ibpy.Device and self.random.random() < 0.8:
            return
        victim = self.objects[kind].pop(self.random.randrange(len(self.objects[kind])))
        if fate == "close":
            victim.close()
            self.keep(victim)
        elif fate == "cycle":
            victim.friend = [victim, self.any(self.random.choice(kinds))]
            gc.collect(self.random.randrange(2))


@pytest.mark.parametrize(
    ("seed", "steps"),
    [(1, 1500), (2, 1500), *(pytest.param(n, 10_000, marks=pytest.mark.soak) for n in range(3, 9))],
)
def test_a_random_walk_never_crashes_hangs_or_leaks(rdma_device_name, seed, steps):
    ibpy.open(rdma_device_name).close()
    gc.collect()
    before = descriptors(), kernel_objects()
    walk = Walk(rdma_device_name, seed)
    walk.run(steps)
    outcomes, completed = walk.outcomes, walk.completed
    del walk
    gc.collect()
    assert (descriptors(), kernel_objects()) == before
    assert outcomes["ok"] > steps / 10, outcomes
    assert outcomes.keys() >= {"ClosedError", "ProtectionError", "TypeError"}, outcomes
    assert completed or rdma_device_name.startswith("siw")  # which needs ibpy.cm to connect
