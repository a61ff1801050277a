"""An engine's threads: waking them, ending them, and asking the kernel what they cost."""

import io
import os
import resource
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Task = Callable[[], object]


class Stopped(BaseException):
    """Unwinds a thread when its engine stops. A strategy's `except Exception` lets it pass."""


class Bell(io.FileIO):
    """An eventfd. A ring is kept until it is cleared, so one that comes early is not lost."""

    def __init__(self) -> None:
        super().__init__(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")

    def ring(self) -> None:
        with suppress(ValueError):  # closed: nobody is listening any more
            self.write(b"\1\0\0\0\0\0\0\0")

    def clear(self) -> None:
        self.read(8)


def sleeper(*descriptors: int) -> Callable[..., list[tuple[int, int]]]:
    """A function that sleeps until a descriptor is readable, or for its argument's milliseconds."""
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return poller.poll


class Usage(NamedTuple):
    context_switches: int = 0
    cpu_seconds: float = 0.0


class Worker(threading.Thread):
    """Runs one task, and hands whatever it raises to `on_error`."""

    def __init__(self, name: str, task: Task, on_error: Callable[[BaseException], None]) -> None:
        super().__init__(name=name, daemon=True)
        self._task = task
        self._on_error = on_error
        self._usage = Usage()
        self._gauges: tuple[Path, int] | None = None
        self._gauges_lock = threading.Lock()

    def run(self) -> None:
        with suppress(OSError):  # without /proc, usage is known only once the thread has ended
            status = Path("/proc", Path("/proc/thread-self").readlink(), "status")
            self._gauges = status, time.pthread_getcpuclockid(threading.get_ident())
        try:
            self._task()
        except Stopped:
            pass
        except BaseException as error:
            self._on_error(error)
        finally:
            used = resource.getrusage(resource.RUSAGE_THREAD)
            with self._gauges_lock:
                self._gauges = None
                self._usage = Usage(used.ru_nvcsw + used.ru_nivcsw, time.thread_time())

    def usage(self) -> Usage:
        with self._gauges_lock:
            if self._gauges is None:
                return self._usage
            status, clock = self._gauges
            lines = status.read_bytes().splitlines()
            switches = sum(int(line.split()[1]) for line in lines if b"ctxt_switches:" in line)
            return Usage(switches, time.clock_gettime(clock))
