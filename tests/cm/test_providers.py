"""The Provider interface is all that `connect` and `listen` know of a provider."""

import errno

import pytest

import ibpy.cm
from ibpy._rdmacm import Unavailable
from ibpy.cm import _providers
from ibpy.cm._provider import Provider
from ibpy.cm._providers.socket.provider import SocketProvider

from .support import PATIENCE


class Absent(Provider):
    name = "absent"

    async def connect(self, builder, address, source, fallback_answers):
        raise Unavailable(errno.ENODEV, "it is not installed")

    def listen(self, builder, address, beside):
        raise Unavailable(errno.ENODEV, "it is not installed")


def test_a_third_provider_takes_its_place_in_the_order(monkeypatch):
    monkeypatch.setattr(_providers, "PROVIDERS", {"absent": Absent(), "socket": SocketProvider()})
    with (
        ibpy.cm.listen(("127.0.0.1", 0), device="soft0") as listener,
        ibpy.cm.connect(listener.address, device="soft1", timeout=PATIENCE) as conn,
    ):
        assert (conn.provider, conn.fallback_reason) == ("socket", "it is not installed")
        with pytest.raises(ibpy.NotSupported, match="it is not installed"):
            ibpy.cm.connect(listener.address, provider="absent")
