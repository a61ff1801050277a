"""Notices the end of a connection: the peer has left, or the queue pair has failed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress

from ibpy._errors import ClosedError, Error
from ibpy._runtime import deadline_after, run_in_background, sleep
from ibpy.cm._provider import Link
from ibpy.verbs import EventType, QPState, QueuePair, Status, Transport
from ibpy.verbs._internal import Resource, qp_observers

CLOSED_HERE = "closed at this end"

# A disconnect takes another way than the data, so either may overtake the other by this long.
_GRACE = 0.1
# A failure may show only in a completion, which the user may never poll. So the monitors look at
# their CQs too, but all of them together only so often.
_MIN_POLL_INTERVAL, _MAX_POLLS_PER_SECOND = 0.5, 200
_UNKNOWN_CAUSE = "it was moved to ERR, or a request from the peer broke a key or a limit"


class Monitor(Resource):
    """A child of the queue pair, so that closing that, its PD or its device also disconnects."""

    def __init__(self, qp: QueuePair, link: Link, peer: str, on_end: Callable[[str], None]) -> None:
        self._qp, self._link, self._peer, self._on_end = qp, link, peer, on_end
        self._key_of_qp = qp.pd.device._key, qp.qp_num
        self._link_ending: str | None = None
        self._qp_failed = False
        self._cause: tuple[Status | EventType, str] | None = None
        self._explanation = ""
        with self._creating(qp):
            self._adopt(f"the connection of {qp}")
            qp_observers[self._key_of_qp] = self
            link.waiters.sources += qp.pd.device._event_sources
            run_in_background(_watch(weakref.ref(self), link))

    def qp_failed(self, code: Status | EventType, description: str) -> None:
        self._qp_failed = True
        if code is not Status.WR_FLUSH_ERR and not self._cause:
            self._cause = code, description
        self._link.waiters.wake_all()

    def explain(self, status: Status) -> str | None:
        if status is Status.RETRY_EXC_ERR and not self._link_ending:
            return None
        return self._explanation or self._diagnose()[1]

    def _has_ended(self, link_ending: str | None) -> bool:
        self._link_ending = self._link_ending or link_ending
        return self._qp_failed or self._link_ending is not None

    def _look_for_failures(self) -> None:
        """The completions stay for the user's next poll."""
        with suppress(Error), self._hold():
            self._qp._rescue_completions()

    def _may_learn_more(self) -> bool:
        """Flushing at once could report a delivered message as lost, or miss why it failed."""
        with suppress(Error):
            if self._link_ending:
                self._link.close()
                return self._qp.send_room < self._qp.max_send_wr
            return self._cause is None
        return False

    def _finish(self) -> None:
        """Flushes the queues, so that nobody waits for a message that cannot come."""
        with suppress(Error), self._hold():
            self._has_ended(_ending_of(self._link))
            self._look_for_failures()
            with suppress(Error):
                self._qp.pd.device._read_events()
                self._qp_failed |= self._qp.state is QPState.ERR
            reason, self._explanation = self._diagnose()
            with suppress(Error):
                self._qp.modify(QPState.ERR)
            self._on_end(reason)
            self._link.close()

    def _is_iwarp(self) -> bool:
        return self._qp.pd.device.transport is Transport.IWARP

    def _flush_the_rest(self) -> None:
        """siw flushes once, as its QP fails, and never completes what is posted just after."""
        with suppress(Error):
            self._qp._flush(0)

    def _diagnose(self) -> tuple[str, str]:
        """Why the connection is over, and what to say of a request that failed for that."""
        ending, (code, cause) = self._link_ending, self._cause or (None, _UNKNOWN_CAUSE)
        on_iwarp = self._is_iwarp()  # a disconnect fails its QP
        is_effect = code is Status.RETRY_EXC_ERR or (not code and (on_iwarp or not self._qp_failed))
        if ending and is_effect:
            return ending, f"the peer at {self._peer} has left ({ending}); make a new connection"
        reason = f"the queue pair failed: {cause}"
        if on_iwarp and not code:
            return reason, f"the peer at {self._peer} has left, or broke off; make a new connection"
        return reason, f"the connection to {self._peer} is over, since {reason}"

    def _wake(self) -> None:
        """`close` has begun, and `wait_disconnect` must return."""
        self._on_end(CLOSED_HERE)
        self._link.close()

    def _free(self) -> None:
        qp_observers.pop(self._key_of_qp, None)
        self._link.close()


def _ending_of(link: Link) -> str | None:
    with suppress(ClosedError):
        return link.ended()
    return None


async def _watch(reference: weakref.ref[Monitor], link: Link) -> None:
    """Holds the monitor only weakly and briefly, so that a connection that is dropped closes."""

    def ask(method: Callable[[Monitor], bool | None], if_gone: bool = False) -> bool | None:
        monitor = reference()
        return if_gone if monitor is None or monitor.closed else method(monitor)

    def is_over() -> bool | None:
        ending = _ending_of(link)
        return ask(lambda monitor: monitor._has_ended(ending), if_gone=True) or None

    while True:
        interval = max(_MIN_POLL_INTERVAL, len(qp_observers) / _MAX_POLLS_PER_SECOND)
        if await link.waiters.until(is_over, deadline_after(interval)):
            break
        ask(Monitor._look_for_failures)
    if ask(Monitor._may_learn_more):
        await sleep(_GRACE)
    ask(Monitor._finish)
    if ask(Monitor._is_iwarp):
        await sleep(_GRACE)  # for the device's own flush
        ask(Monitor._flush_the_rest)
