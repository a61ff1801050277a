"""Senders: how many packets share a post, and with it a completion."""

from ibpy._text import in_range

MAX_CHAIN = 1024


class Sender:
    """Posts up to `chain` requests at once and signals only the last.

    No post ends unsignaled, so the buffers of a sender that falls idle always come back.
    """

    name: str
    chain: int

    def chain_for(self, depth: int) -> int:
        """Half a queue at most, so that one half can drain while the other is filled."""
        return max(1, min(self.chain, depth // 2))


class Each(Sender):
    """Posts and signals every packet alone."""

    name = "each"
    chain = 1


class Batched(Sender):
    """Chains the packets that are ready, and never waits for more."""

    name = "batched"

    def __init__(self, chain: int = 32) -> None:
        self.chain = in_range("chain", chain, 1, MAX_CHAIN)


SENDERS: dict[str, type[Sender]] = {"each": Each, "batched": Batched}
