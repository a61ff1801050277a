"""A handle on the management side of a port."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, Self

from ibpy._errors import ClosedError, InvalidArgument
from ibpy._text import in_range, quoted
from ibpy.mad._agent import Agent
from ibpy.mad._driver import Driver
from ibpy.mad._errors import Drop
from ibpy.mad._request import Handler, Route
from ibpy.mad._rmpp import RmppLimits
from ibpy.mad._transports.base import PortStatus, Registration
from ibpy.mad._wire import OUI_CLASSES, RESPONSE_METHODS, RMPP_DATA_OFFSET


class MadPort:
    """Makes agents. `ibpy.mad.open` and `MemoryNetwork.attach` return one. Thread safe."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver.retain()
        self._release = [driver.release]  # popped, so that of two closers only one releases
        self._agents: list[Agent] = []

    @property
    def name(self) -> str:
        return self._driver.transport.name

    @property
    def closed(self) -> bool:
        return not self._release

    def agent(
        self,
        mgmt_class: int,
        class_version: int,
        *,
        methods: Iterable[int] = (),
        on_request: Handler | None = None,
        on_unmatched: Handler | None = None,
        oui: int = 0,
        rmpp: Literal["auto", "user"] = "auto",
        limits: RmppLimits | None = None,
    ) -> Agent:
        """Registers an agent. Its handlers run on the port's thread, and must not block.

        Args:
            methods: the requests to serve. Each goes to `on_request(mad, source)`.
            on_unmatched: gets the responses of this class that no request waits for, where the
                transport passes them on. For an agent that matches what it `send`s by itself.
            oui: the vendor, in classes 0x30 to 0x4f.
            rmpp: "auto" leaves RMPP to the kernel where there is one; "user" always uses ours.
        """
        served = frozenset(in_range("a method", method, 0, 0xFF) for method in methods)
        if served & RESPONSE_METHODS:
            raise InvalidArgument("methods lists requests; responses go to whoever asked")
        if bool(served) != bool(on_request):
            raise InvalidArgument("an agent that serves needs both methods= and on_request=")
        if bool(oui) != (mgmt_class in OUI_CLASSES):
            raise InvalidArgument("classes 0x30 to 0x4f need oui=, and no other class takes it")
        if rmpp not in ("auto", "user"):
            raise InvalidArgument(f'rmpp must be "auto" or "user", not {quoted(rmpp)}')
        transport = self._driver.transport
        registration = Registration(
            in_range("mgmt_class", mgmt_class, 1, 0xFF),
            in_range("class_version", class_version, 0, 0xFF),
            served,
            in_range("oui", oui, 0, 0xFFFFFF),
            kernel_rmpp=rmpp == "auto" and transport.has_rmpp and mgmt_class in RMPP_DATA_OFFSET,
        )

        def make_route() -> Route:
            self._driver.router.check_free(registration)
            handle = transport.register(registration)
            return Route(registration, handle, on_request, on_unmatched, limits or RmppLimits())

        self._require_open()
        agent = Agent(self._driver, self._driver.add(make_route))
        self._agents.append(agent)
        for other in [other for other in self._agents if other.closed]:
            self._agents.remove(other)
        return agent

    def status(self) -> PortStatus:
        """The port's LID, subnet manager and P_Keys, as they are now."""
        self._require_open()
        return self._driver.transport.status(self.agent)

    def dropped(self) -> dict[Drop, int]:
        """How many received MADs went to nobody, by reason, on this port in this process."""
        return dict(self._driver.router.dropped)

    def close(self) -> None:
        """Closes the agents that were made through this handle."""
        try:
            release = self._release.pop()
        except IndexError:
            return
        for agent in self._agents.copy():
            agent.close()
        release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<MadPort {self.name}{', closed' if self.closed else ''}>"

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedError(f"MAD port {self.name} is closed")
        self._driver.require_usable()
