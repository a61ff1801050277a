"""How the verbs ask for a path. They know neither the SA nor rdma_cm, only this interface."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import cache, cached_property
from typing import Protocol

from ibpy.verbs._addressing import site
from ibpy.verbs._devices.port import Port, PortInfo
from ibpy.verbs._enums import LinkLayer
from ibpy.verbs._identifiers import DEFAULT_PKEY, Gid
from ibpy.verbs._path import Path

_DEFAULT_LIFETIME = 15  # gives up on a silent peer after about two seconds


@dataclass(frozen=True)
class PathRequest:
    """Two ends, and what the fabric's policy may weigh."""

    port: Port
    sgid: Gid
    dgid: Gid
    _: KW_ONLY
    dlid: int | None = None
    """The LID that the peer gave. Without one, InfiniBand has no path but the SA's."""
    pkey: int = DEFAULT_PKEY
    mtu: int = 4096
    """The most that the peer takes."""
    traffic_class: int | None = None
    """The IP type of service, or on InfiniBand the QoS class. None is the site's."""
    service_id: int | None = None

    def __post_init__(self) -> None:
        if self.traffic_class is None:
            object.__setattr__(self, "traffic_class", site.traffic_class())

    @cached_property
    def port_info(self) -> PortInfo:
        return self.port.query()

    @property
    def on_infiniband(self) -> bool:
        return self.port_info.link_layer is LinkLayer.INFINIBAND

    def default_path(self) -> Path:
        """All that is known without asking the fabric."""
        traffic_class = self.traffic_class
        if traffic_class is None and not self.on_infiniband:
            traffic_class = site.default_roce_tos(self.port)
        return Path(
            dgid=self.dgid,
            sgid=self.sgid,
            dlid=self.dlid or 0,
            slid=self.port_info.lid,
            mtu=min(self.port_info.active_mtu, self.mtu),
            pkey=self.pkey,
            packet_lifetime=_DEFAULT_LIFETIME,
            traffic_class=traffic_class or 0,
        )


class PathResolver(Protocol):
    generation: int
    """Counts the port and SM events after which an earlier path may be out of date."""

    def forget_removed_devices(self) -> None:
        """Drops what it holds of them, which the kernel may be waiting for."""

    def cached(self, request: PathRequest) -> Path | None:
        """What `resolve` would give, if that takes no waiting."""

    async def resolve(
        self, request: PathRequest, timeout: float | None = None, *, warn: bool = True
    ) -> Path:
        """A coroutine of the runtime's. If nobody answers in time, it gives the default path.

        A timeout of None leaves the choice to the resolver, which never waits for long.

        Raises:
            NoPath: the SA knows that there is none.
        """


@cache
def path_resolver() -> PathResolver:
    from ibpy._paths import resolver  # the one import of a higher layer: see pyproject.toml

    return resolver
