"""An engine's threads: ending them, and asking the kernel what they cost."""

import resource
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Task = Callable[[], object]


class Stopped(BaseException):
    """Unwinds a thread when its engine stops. A strategy's `except Exception` lets it pass."""


class Usage(NamedTuple):
    context_switches: int = 0
    cpu_seconds: float = 0.0


class EngineThread(threading.Thread):
    """Runs one task, and hands whatever it raises to `on_error`."""

    def __init__(self, name: str, task: Task, on_error: Callable[[BaseException], None]) -> None:
        super().__init__(name=name, daemon=True)
        self._task = task
        self._on_error = on_error
        self._usage = Usage()
        self._counters: tuple[Path, int] | None = None
        self._counters_lock = threading.Lock()

    def run(self) -> None:
        with suppress(OSError):  # without /proc, usage is known only once the thread has ended
            status = Path("/proc", Path("/proc/thread-self").readlink(), "status")
            self._counters = status, time.pthread_getcpuclockid(threading.get_ident())
        try:
            self._task()
        except Stopped:
            pass
        except BaseException as error:
            self._on_error(error)
        finally:
            used = resource.getrusage(resource.RUSAGE_THREAD)
            with self._counters_lock:
                self._counters = None
                self._usage = Usage(used.ru_nvcsw + used.ru_nivcsw, time.thread_time())

    def usage(self) -> Usage:
        with self._counters_lock:
            if self._counters is None:
                return self._usage
            status, clock = self._counters
            lines = status.read_bytes().splitlines()
            switches = sum(int(line.split()[1]) for line in lines if b"ctxt_switches:" in line)
            return Usage(switches, time.clock_gettime(clock))
