"""Layouts: which completion queues there are, and which of them raise events."""

from abc import ABC, abstractmethod

from ibpy.verbs import CompletionQueue, Device


class Layout(ABC):
    name: str

    #: The send CQ is kept from the strategy: senders reap it, and a timer when they are idle.
    lazy = False

    @abstractmethod
    def create_cqs(
        self, device: Device, send_depth: int, recv_depth: int
    ) -> tuple[CompletionQueue, CompletionQueue]:
        """Returns the send CQ and the receive CQ, which may be one. No two share a channel."""


class Shared(Layout):
    """One CQ for sends and receives."""

    name = "shared"

    def create_cqs(
        self, device: Device, send_depth: int, recv_depth: int
    ) -> tuple[CompletionQueue, CompletionQueue]:
        cq = device.create_cq(send_depth + recv_depth)
        return cq, cq


class Split(Layout):
    """A CQ each, both raising events, on different vectors where the device has several."""

    name = "split"

    def create_cqs(
        self, device: Device, send_depth: int, recv_depth: int
    ) -> tuple[CompletionQueue, CompletionQueue]:
        send_cq = device.create_cq(send_depth, vector=min(1, device.comp_vectors - 1))
        try:
            return send_cq, device.create_cq(recv_depth)
        except BaseException:
            send_cq.close()
            raise


class SplitLazy(Split):
    """A CQ each; the send CQ is never armed."""

    name = "split-lazy"
    lazy = True


LAYOUTS: dict[str, type[Layout]] = {kind.name: kind for kind in (Shared, Split, SplitLazy)}
