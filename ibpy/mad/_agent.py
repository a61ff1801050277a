"""A program's presence in one management class of a port."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Self

from ibpy._errors import InvalidArgument
from ibpy._runtime.futures import settle, wait, wait_async
from ibpy._text import in_range
from ibpy.mad import _rmpp
from ibpy.mad._driver import Driver
from ibpy.mad._request import Request, Route, checked_timeout
from ibpy.mad._wire import (
    MAD_SIZE,
    RESPONSE_METHODS,
    RMPP_DATA_OFFSET,
    Address,
    Mad,
    checked,
)


class Agent:
    """Sends requests and answers them. `MadPort.agent` makes one. Thread safe."""

    def __init__(self, driver: Driver, route: Route) -> None:
        self._driver = driver
        self._route = route
        self.closed = False

    def request(self, mad: Mad, to: Address, *, timeout: float = 1.0, retries: int = 3) -> Mad:
        """Sends a request and returns its response, whatever the status in it.

        Each of the 1 + `retries` attempts waits for `timeout` seconds.

        Raises:
            Timeout: no attempt was answered.
            TransferError: the RMPP transfer of the request or of the response failed.
            QueueFull: the port has too many requests, or the agent too many transfers, under way.
        """
        self._driver.require_other_thread()
        return wait(self.submit(mad, to, timeout=timeout, retries=retries))

    async def request_async(
        self, mad: Mad, to: Address, *, timeout: float = 1.0, retries: int = 3
    ) -> Mad:
        """`request` for asyncio."""
        return await wait_async(self.submit(mad, to, timeout=timeout, retries=retries))

    def submit(
        self, mad: Mad, to: Address, *, timeout: float = 1.0, retries: int = 3
    ) -> Future[Mad]:
        """`request` without waiting. Cancelling the future frees `mad.tid` for another request.

        A response to the cancelled request then completes that other one.
        """
        if mad.method in RESPONSE_METHODS:
            raise InvalidArgument(f"method {mad.method:#04x} is a response; use send()")
        future: Future[Mad] = Future()

        def done(request: Request) -> None:
            if request.error:
                settle(future, request.error)
            else:
                response = Mad.unpack(request.response, rmpp=request.by_rmpp)
                settle(future, response._replace(tid=mad.tid))

        request = Request(
            self._route, self._message(mad), checked(to), done, mad.tid,
            checked_timeout(timeout), in_range("retries", retries, 0, 1000),
        )  # fmt: skip
        for _, error in self._driver.request([request]):
            raise error
        future.add_done_callback(lambda _: self._driver.cancel(request))
        return future

    def send(self, mad: Mad, to: Address) -> Future[None]:
        """Sends a response, or any MAD whose answer the port should not wait for.

        The future is done when the transport has the MAD or, with our own RMPP, when the peer has.
        """
        future: Future[None] = Future()
        self._driver.send(
            self._route, self._message(mad), checked(to), lambda error: settle(future, error)
        )
        return future

    def close(self) -> None:
        """Pending requests fail with `ClosedError`, and transfers are aborted."""
        self.closed = True
        self._driver.remove(self._route)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        mgmt_class, version, *_ = self._route.registration
        state = ", closed" if self.closed else ""
        return f"<Agent {self._driver.transport.name} class {mgmt_class:#04x} v{version}{state}>"

    def _message(self, mad: Mad) -> bytes:
        message = mad.pack()
        if (mad.mgmt_class, mad.class_version) != self._route.registration[:2]:
            raise InvalidArgument(
                f"{self!r} cannot send a MAD of class {mad.mgmt_class:#04x} v{mad.class_version}"
            )
        if len(message) <= MAD_SIZE and not mad.rmpp:
            return message.ljust(MAD_SIZE, b"\0")
        if mad.mgmt_class not in RMPP_DATA_OFFSET:
            raise InvalidArgument(
                f"class {mad.mgmt_class:#04x} has no RMPP, so a MAD holds at most 232 bytes of data"
            )
        if len(message) > self._route.limits.size:
            raise InvalidArgument(
                f"a message of {len(message)} bytes is over the agent's limit of "
                f"{self._route.limits.size}; raise RmppLimits.size"
            )
        return _rmpp.with_header(message.ljust(RMPP_DATA_OFFSET[mad.mgmt_class], b"\0"), _rmpp.DATA)
