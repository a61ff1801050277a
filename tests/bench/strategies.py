"""Strategies that the benchmark's nodes load by name."""

import time

from ibpy.completion import Strategy


class Slowed(Strategy):
    def run(self, queue):
        while True:
            queue.poll()
            time.sleep(0.005)


class Broken(Strategy):
    def run(self, queue):
        raise RuntimeError("out of order")
