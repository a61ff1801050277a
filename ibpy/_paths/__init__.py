"""The one path resolver, so that the same two ends get the same path whoever asks."""

from ibpy._paths.gids import GidPair, can_pair, choose_pair, possible_pairs, usable_gids
from ibpy._paths.lookup import resolver

__all__ = ["GidPair", "can_pair", "choose_pair", "possible_pairs", "resolver", "usable_gids"]
