"""Runs in each of two guests: links to the other, and judges the link by ping and iperf3."""

import os
import re

from ibpy.ipoib._pair import await_reachable, node
from tests.ipoib.traffic import PATIENCE, ping, run
from tests.waiting import eventually

GUEST = int(os.environ["IBPY_LAB_GUEST"])
OTHER = f"203.0.113.{2 - GUEST}"
CASES = [
    ("rxe0", {"mode": "datagram", "qkey": 1}),
    ("rxe0", {"mode": "connected", "qkey": 2}),
    ("siw0", {"peers": [f"198.51.100.{2 - GUEST}"]}),
]


def serve(here):
    run(here, "iperf3 --server --one-off", timeout=3 * PATIENCE)


def judge(here, name):
    await_reachable(here, OTHER, timeout=3 * PATIENCE)
    ping(here, OTHER, f"-Mdo -s{here.interface.mtu - 28}")
    ping(here, "2001:db8::2")
    connections = len(here.interface.status()["connections"])
    client = f"iperf3 --time 2 --format m --client {OTHER}"
    found = eventually(lambda: re.search(r"(\S+) Mbits/sec +receiver", run(here, client, False)))
    print(f"{name}: {connections} connections, {found[1]} Mbit/s", flush=True)


for device, options in CASES:
    with node(device, GUEST + 1, **options) as here:
        if GUEST:
            serve(here)
        else:
            judge(here, f"{device} {here.interface.status()['mode']}")
