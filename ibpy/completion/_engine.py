"""The engine: a layout, a strategy and a sender, running around one handler."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, Self, TypeVar

from ibpy._errors import ClosedError, Error, InvalidArgument, system_errors
from ibpy._text import in_range, quoted
from ibpy.completion._layouts import LAYOUTS, Layout
from ibpy.completion._queue import Handler, Queue
from ibpy.completion._senders import SENDERS, Sender
from ibpy.completion._source import Reaper, Source, Stalls, Transmit, Transmitter
from ibpy.completion._strategies import STRATEGIES, Strategy
from ibpy.completion._thread import EngineThread, Stopped, Task
from ibpy.verbs import Destination, Device, Endpoint, QueuePair

DEFAULT_LAYOUT = "split-lazy"
DEFAULT_STRATEGY = "napi"
DEFAULT_SENDER = "batched"
MAX_BUDGET = 4096

Part = TypeVar("Part")


@dataclass(frozen=True)
class Counters:
    """What an engine has done since it was made. Subtract two to get an interval's."""

    interrupts: int = 0  #: events taken from completion channels
    arms: int = 0
    polls: int = 0
    empty_polls: int = 0
    completions: int = 0
    stalls: int = 0  #: times that a source found no room
    context_switches: int = 0  #: of the engine's threads, by the kernel's count
    cpu_seconds: float = 0.0  #: likewise

    def __sub__(self, earlier: Counters) -> Counters:
        return Counters(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


class Engine:
    """Makes completion queues and, once started, gives `handler` every batch that they yield.

    Create queue pairs on `send_cq` and `recv_cq`; the depths are the sums over all of them.
    `handler(done)` gets a `Completions` that is valid until it returns and may hold sends,
    receives and failures. Unless the strategy says otherwise, several threads call it at once.

    If a handler, source or strategy raises, the engine stops, keeps the exception in `error`,
    and calls `on_error(exception)`. Without `on_error`, `close` raises it.
    """

    def __init__(
        self,
        device: Device,
        handler: Handler,
        *,
        layout: str | Layout = DEFAULT_LAYOUT,
        strategy: str | Strategy = DEFAULT_STRATEGY,
        sender: str | Sender = DEFAULT_SENDER,
        send_depth: int = 512,
        recv_depth: int = 512,
        budget: int = 64,
        on_error: Callable[[BaseException], object] | None = None,
    ) -> None:
        self.layout: Layout = _choose("layout", layout, LAYOUTS, Layout)
        self.strategy: Strategy = _choose("strategy", strategy, STRATEGIES, Strategy)
        self.sender: Sender = _choose("sender", sender, SENDERS, Sender)
        budget = in_range("budget", budget, 1, MAX_BUDGET)
        largest = device.limits.max_cqe
        recv_depth = in_range("recv_depth", recv_depth, 1, largest - 1)
        send_depth = in_range("send_depth", send_depth, 1, largest - recv_depth)
        self.send_cq, self.recv_cq = self.layout.create_cqs(device, send_depth, recv_depth)
        self.error: BaseException | None = None
        self._chain = self.sender.chain_for(send_depth)
        self._on_error = on_error
        self._error_reported = on_error is not None
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._started = self._stopped = False
        self._workers: list[EngineThread] = []
        self._sources: list[Source] = []
        self._stalls = Stalls()
        cqs = [self.recv_cq] if self.send_cq is self.recv_cq else [self.recv_cq, self.send_cq]
        self._queues = [Queue(cq, handler, budget, self._stalls) for cq in cqs]
        self._reaper = Reaper(self._queues[-1]) if self.layout.lazy else None
        # A source with nothing to send is just its timer, here for what other threads post.
        self._timer = self.add_source(lambda chain: Transmit.IDLE) if self._reaper else None

    def __repr__(self) -> str:
        return f"<Engine {self.layout.name}, {self.strategy.name}, {self.sender.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add_source(self, transmit: Transmitter, fd: int | None = None) -> Source:
        """Gives `transmit(chain)` a thread, which calls it at the start and then as it asks.

        It should post what is ready, at most `chain` requests at a time with only the last of
        them signaled, and return a `Transmit`. `fd` is readable when there is more to send.
        """
        with self._lock:
            self._require_not_stopped()
            source = Source(transmit, fd, self._chain, self._stalls, self._reaper)
            self._sources.append(source)
            if self._started:
                self._spawn("source", source._run)
            return source

    def start(self) -> None:
        """Starts the threads. Completions that are already queued are handled first."""
        with self._lock:
            self._require_not_stopped()
            if self._started:
                return
            self._started = True
            for task in self.strategy.tasks(self._queues[:1] if self._reaper else self._queues):
                self._spawn(self.strategy.name, partial(self._serve, task))
            for source in self._sources:
                self._spawn("source", source._run)

    def send(
        self,
        qp: QueuePair,
        messages: Sequence[Any],
        *,
        wr_ids: Sequence[int] | None = None,
        to: Destination | Endpoint | None = None,
    ) -> int:
        """Posts as many of `messages` as fit, in the sender's way, and returns how many.

        Only the last of each chain completes, and thereby frees those before it.
        It never waits for room.

        Raises:
            ClosedError: the engine has failed, so no room would ever come back.
        """
        if wr_ids is None:
            wr_ids = range(len(messages))
        elif len(wr_ids) != len(messages):
            raise InvalidArgument(
                f"{len(messages)} messages need as many wr_ids, not {len(wr_ids)}"
            )
        self.reap()
        if self.error is not None:
            self._require_not_stopped()
        count, chain = min(len(messages), qp.send_room), self.sender.chain_for(qp.max_send_wr)
        for start in range(0, count, chain):
            end = min(start + chain, count)
            if end - start == 1:
                qp.post_send(messages[start], wr_ids[start], to=to)
            else:
                pieces, ids = messages[start:end], wr_ids[start:end]
                qp.batch(pieces, wr_ids=ids, signal_every=chain, to=to).post()
        return count

    def reap(self) -> None:
        """Under `split-lazy`, handles finished sends now and sets the timer for the rest.

        Call it when you post on a queue pair yourself, outside a source. Else it does nothing.
        """
        if self._reaper and self._timer:
            try:
                self._reaper.reap()
            except Stopped:
                pass
            except Exception as error:  # the handler's, as on any other thread
                self._fail(error)
            self._timer._restart_timer()

    def counters(self) -> Counters:
        usage = [worker.usage() for worker in self._workers]
        return Counters(
            interrupts=sum(queue._interrupts for queue in self._queues),
            arms=sum(queue._arms for queue in self._queues),
            polls=sum(queue._polls for queue in self._queues),
            empty_polls=sum(queue._empty_polls for queue in self._queues),
            completions=sum(queue._completions for queue in self._queues),
            stalls=sum(source._times_stalled for source in self._sources),
            context_switches=sum(used.context_switches for used in usage),
            cpu_seconds=sum(used.cpu_seconds for used in usage),
        )

    def check(self) -> None:
        """Raises the exception that stopped the engine, if one did."""
        if self.error is not None:
            self._error_reported = True
            raise self.error

    def stop(self) -> None:
        """Ends the threads for good, and waits for them unless it is called on one of them."""
        if os.getpid() != self._pid:
            return  # the threads and their eventfds are the parent's
        self._request_stop()
        if threading.current_thread() not in self._workers:
            for worker in self._workers:
                worker.join()

    def close(self) -> None:
        """Stops the engine and closes its completion queues, and so their queue pairs."""
        if threading.current_thread() in self._workers:
            raise Error("an engine cannot be closed from one of its own threads; call stop() there")
        self.stop()
        for part in self._parts():
            part._close()
        self.send_cq.close()
        self.recv_cq.close()
        if not self._error_reported:
            self.check()

    def _request_stop(self) -> None:
        with self._lock:
            self._stopped = True
            for part in self._parts():
                part._stop()

    def _parts(self) -> list[Queue | Source]:
        return [*self._queues, *self._sources]

    def _require_not_stopped(self) -> None:
        if self._stopped:
            raise ClosedError(f"{self!r} has stopped; make a new one") from self.error

    def _serve(self, task: Task) -> None:
        task()
        if not self._stopped:
            raise Error(f"{type(self.strategy).__name__} returned early; it must serve for ever")

    def _spawn(self, name: str, task: Task) -> None:
        worker = EngineThread(f"ibpy-{name}", task, self._fail)
        self._workers.append(worker)
        try:
            with system_errors("cannot start the engine's thread"):
                worker.start()
        except Error:  # no more threads; one that never ran cannot be joined
            self._workers.remove(worker)
            raise

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            if self.error is not None:
                return
            self.error = error
        self._request_stop()  # not waiting: the caller may hold what a handler wants
        if self._on_error:
            self._on_error(error)


def _choose(what: str, choice: object, known: Mapping[str, Callable[[], Part]], base: type) -> Part:
    if isinstance(choice, str) and choice in known:
        return known[choice]()
    if isinstance(choice, base):
        return choice  # type: ignore[return-value]
    raise InvalidArgument(
        f"{what} must be one of {', '.join(known)}, or a {base.__name__} instance, "
        f"not {quoted(choice)}"
    )
