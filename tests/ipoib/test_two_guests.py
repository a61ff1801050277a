import re
import sys
from pathlib import Path

import pytest

import ibpy.lab


@pytest.mark.soak
def test_ping_and_iperf3_between_two_guests(tmp_path):
    command, root = [sys.executable, "-m", "tests.ipoib.two_guests"], Path(__file__).parents[2]
    with (tmp_path / "output").open("w") as output:
        status = ibpy.lab.fabric("vm", guests=2).run(command, cwd=root, stdout=output, timeout=600)
    text = (tmp_path / "output").read_text()
    print(text)
    assert status == 0
    results = re.findall(r"(\w+ \w+): (\d) connections, ([\d.]+) Mbit/s", text)
    assert [(name, count) for name, count, rate in results if float(rate) > 0] == [
        ("rxe0 datagram", "0"),
        ("rxe0 connected", "1"),
        ("siw0 connected", "1"),
    ]
