"""Strategies that the benchmark's nodes load by name."""

import itertools
import threading
import time

from ibpy.completion import Strategy
from ibpy.completion._internal import EngineThread


class Slowed(Strategy):
    def run(self, queue):
        while True:
            queue.poll()
            time.sleep(0.005)


class Broken(Strategy):
    def run(self, queue):
        raise RuntimeError("out of order")


class Burner(Strategy):
    """NAPI, which also burns a tenth of the CPU time that its whole engine has used otherwise."""

    def run(self, queue):
        poll, budget, burnt, used_at_first = queue.poll, queue.budget, 0, None
        for turn in itertools.count(1):
            if poll() < budget:
                queue.arm()
                if poll() < budget:
                    queue.wait()
            if turn % 16 == 0:
                start = time.thread_time()
                if used_at_first is None:
                    engine = (t for t in threading.enumerate() if isinstance(t, EngineThread))
                    clocks = [time.pthread_getcpuclockid(thread.ident) for thread in engine]
                    used_at_first = sum(map(time.clock_gettime, clocks))
                used = sum(map(time.clock_gettime, clocks)) - used_at_first - burnt
                while (now := time.thread_time()) - start < used / 10 - burnt:
                    pass
                burnt += now - start
