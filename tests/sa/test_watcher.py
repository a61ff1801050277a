import os
import threading

from ibpy.mad import MemoryNetwork
from ibpy.sa._watcher import Watcher


def test_the_thread_keeps_its_descriptor_until_close_has_rung_it(monkeypatch):
    busy, closing, ring = threading.Event(), threading.Event(), os.eventfd_write

    def ring_late(descriptor, count):
        closing.set()
        watcher.thread.join(0.3)  # time enough to see the flag and leave, if it may
        ring(descriptor, count)

    with MemoryNetwork() as network:
        watcher = Watcher(network.attach(1), lambda: None)
        monkeypatch.setattr(watcher, "_check", lambda: (busy.set(), closing.wait(30)))
        watcher.look()
        watcher.thread.start()
        assert busy.wait(30)
        monkeypatch.setattr(os, "eventfd_write", ring_late)
        watcher.close()
        watcher.thread.join(30)
        assert not watcher.thread.is_alive()
