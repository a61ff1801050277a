"""Durations, shares, sizes, rates, names and P_Keys, as people type them."""

import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ibpy
from ibpy import InvalidArgument
from ibpy._values import parse_duration, parse_name, parse_rate, parse_share, parse_size
from ibpy.sa._path_query import PathQuery
from ibpy.verbs._identifiers import _pkey_of_text, parse_pkey

parse_layout = partial(parse_name, choices=["shared", "split-lazy"], name="layout")


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (parse_duration, [0.01, "0.01", ".01s", "10ms", " 10 MS ", "1e-2", "1e4us", "1e4µs"], 0.01),
        (parse_duration, ["90", "90s", "90 seconds", "1.5m", "1m30s", "1 min 30 sec"], 90),
        (parse_duration, ["100us", "100000ns"], 0.0001),
        (parse_duration, ["1d", "24H", "23h60m"], 86400),
        (parse_share, [0.01, "0.01", "1%", "1 %", "1e-2"], 0.01),
        (parse_share, ["1", "100%"], 1),
        (parse_size, [4096, "4096", "4k", "4 KiB", "4KB", "0x1000", "4_096", "4096 bytes"], 4096),
        (parse_size, ["1.5M", "1536 kib"], 3 << 19),
        (parse_size, ["1e6", "1000000B"], 10**6),
        (parse_size, [str(2**63 - 1)], 2**63 - 1),
        (parse_rate, [1e8, "1e8", "100M", "100m", "0.1G", "100 Mbit/s", "100Mbps", "100MBit"], 1e8),
        (partial(parse_rate, bare=1e9), ["40", "40G", "40 Gb/sec", "40000M", "4e10bps"], 4e10),
        (parse_layout, ["split-lazy", "SPLIT_LAZY", " Split-Lazy"], "split-lazy"),
    ],
)
def test_ordinary_spellings(parse, spellings, value):
    assert [parse(spelling) for spelling in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "bad", "example"),
    [
        (parse_duration, ["1:30", "1m30", "5 apples", "1e12", "1s-2s", "0,5"], "10ms"),
        (parse_share, ["5", "101%", "1%%"], "1%"),
        (parse_size, ["1.5", "4 parsecs", "1,024"], "64k"),
        (parse_rate, ["fast", "10 MB/s", "1GB", "1Gi"], "40G"),
        (parse_layout, ["split"], "split-lazy"),
    ],
)
def test_a_refusal_is_short_and_shows_a_spelling_that_works(parse, bad, example):
    parse(example)
    for spelling in [*bad, "", "-1", "nan", "inf", "1e999", "9" * 10_000]:
        with pytest.raises(InvalidArgument, match=example) as raised:
            parse(spelling)
        assert len(str(raised.value)) < 200


@given(st.text("0123456789.eE+-_ %/kmgsbixµ²", max_size=12))
def test_any_text_gives_a_number_or_a_refusal(text):
    for parse in parse_duration, parse_share, parse_size, parse_rate:
        with suppress(InvalidArgument):
            assert 0 <= parse(text) < float("inf")


@pytest.mark.parametrize(
    ("option", "typed", "plain"),
    [
        ("mtu", "2K", 2048),
        ("mtu", ">= 1 KiB", ">=1024"),
        ("rate_gbps", "40G", 40),
        ("rate_gbps", "<2.5 Gbit/s", "<2.5"),
        ("rate_gbps", "BEST", "best"),
    ],
)
def test_a_path_query_takes_the_same_spellings(option, typed, plain):
    assert PathQuery.parse(1, {option: typed}) == PathQuery.parse(1, {option: plain})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("10", ["P_Key 10 is read as decimal: 0x000a. If you meant hex, write 0x0010."]),
        ("0010", ["P_Key 0010 is read as hex: 0x0010. If you meant decimal, write 0x000a."]),
        ("8010", ["P_Key 8010 is read as hex: 0x8010. If you meant decimal, write 0x1f4a."]),
        *((clear, []) for clear in ("0x10", "7", "0007", "7fff", "32784")),
    ],
)
def test_a_pkey_that_could_be_in_either_base_is_spelled_out_once(text, said, caplog):
    _pkey_of_text.cache_clear()
    assert parse_pkey(text) == parse_pkey(text)
    assert caplog.messages == said


def test_a_device_opens_in_any_letter_case():
    with ibpy.open("Soft1:1") as device:
        assert device.name == "soft1"


def test_the_command_line_takes_units_and_any_letter_case():
    lab = "lab run --on SOFT --timeout 2m --"
    fault = "soft fault SOFT1 --drop 1% --delay 10ms --fail-connect NO_ROUTE --pkey 10 --seconds 0"
    program = sys.executable, "-m", "ibpy"
    command = [*program, *lab.split(), *program, *fault.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0
    assert result.stderr.startswith("P_Key 10 is read as decimal")
