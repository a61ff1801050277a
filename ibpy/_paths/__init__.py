"""The one path resolver, so that the same two ends get the same path whoever asks."""

from ibpy._paths.gids import TypedGid, can_pair, first_pair, usable_gids
from ibpy._paths.lookup import resolver

__all__ = ["TypedGid", "can_pair", "first_pair", "resolver", "usable_gids"]
