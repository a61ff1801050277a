"""Keeps the fuzz targets working, and replays what `make fuzz` has found."""

from pathlib import Path

import pytest

from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_cut_short_and_past_findings(name):
    function, seeds = TARGETS[name]
    for seed in seeds:
        for length in {*range(min(len(seed), 80)), len(seed) - 1, len(seed)}:
            function(seed[:length])
    for finding in Path(__file__).parent.glob(f"findings/{name}-*"):
        function(finding.read_bytes())
