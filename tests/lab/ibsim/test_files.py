"""Each of the lab's files works alone and with the others, and a mistake in one is named."""

import json
import subprocess
import sys
from itertools import combinations

import pytest

import ibpy
from ibpy.lab.ibsim._files import _SHIPPED
from ibpy.lab.ibsim._options import check_options
from tests.lab.ibsim.support import lab_run, needs_ibsim
from tests.lab.ibsim.test_lab import POLICY, TOPOLOGY

pytestmark = needs_ibsim

LANES = "0,0,3,2,1,1,3,0,15,15,15,15,15,15,15,15"
OWN = {
    "topology": TOPOLOGY,
    "partitions": "Default=0x7fff, ipoib,\N{NO-BREAK SPACE}sl=2 : ALL=full ;",
    "qos-policy": POLICY,
    "opensm-config": f"qos_sl2vl {LANES}",
}
SHIPPED = dict(
    zip(OWN, ["fabric.net", "partitions.conf", "qos-policy.conf", "opensm.conf"], strict=True)
)
PATH = sys.executable, "-m", "ibpy", "path", "--json"


def mixes(*quick):
    every = [mix for count in range(1, 5) for mix in combinations(OWN, count)]
    slow = pytest.mark.soak
    return [pytest.param(m, id="+".join(m), marks=() if m in quick else slow) for m in every]


@pytest.mark.parametrize("mix", mixes(("topology",), ("partitions", "opensm-config")))
def test_files_of_ones_own_give_their_sl_and_vl(tmp_path, mix):
    for option in mix:
        (tmp_path / option).write_text(OWN[option])
    peer = "first host" if "topology" in mix else "node3"
    result = lab_run(*(f"--{name}={name}" for name in mix), "--", *PATH, peer, cwd=tmp_path)
    assert result.stderr == ""
    path = json.loads(result.stdout)
    sl = 4 if "qos-policy" in mix else 2 if "partitions" in mix else 0
    lanes = {0: 0, 2: 3, 4: 1} if "opensm-config" in mix else {0: 0, 2: 1, 4: 2}
    assert (path["sl"], path["vl"]) == (sl, lanes[sl])


@pytest.mark.parametrize("mix", mixes(("topology", "qos-policy")))
def test_copies_of_the_shipped_files_work(tmp_path, mix):
    options = (f"--{name}={_SHIPPED / SHIPPED[name]}" for name in mix)
    result = lab_run(*options, "--", *PATH, "storage", cwd=tmp_path)
    has_policy = "qos-policy" in mix or "topology" not in mix
    assert json.loads(result.stdout)["sl"] == (5 if has_policy else 0)
    lacks_partitions = {"topology", "qos-policy"} <= set(mix) and "partitions" not in mix
    warning = "no partition has the QoS policy's P_Key 0x0010 or 0x0020\n"
    assert result.stderr == (warning if lacks_partitions else "")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"qos_sl2vl = {LANES}", f"write 'qos_sl2vl {LANES}'"),
        ("qos=TRUE", "write 'qos TRUE'"),
        ("sweep_interval: 5", "write 'sweep_interval 5'"),
        ("qos true", "qos 'true' as FALSE"),
        ("sm_sl 010", "sm_sl '010' as octal"),
        ("sweep_interval 10s", "sweep_interval: expected numeric input"),
        ("lmc 300", "lmc: value out of range"),
        ("qos_max_vls 99", "qos_max_vls: 99"),
        ("qos_sl2vl " + LANES.replace(",", " "), "qos_sl2vl: .* improperly formatted"),
        ("qos_ca_sl2vl " + LANES.replace("15", "16"), "qos_ca_sl2vl: vl=16 out of range"),
        ("qos_vlarb_high 0:4,1:300", "weight=300 out of range"),
    ],
)
def test_an_option_that_opensm_would_misread_is_refused(line, words):
    with pytest.raises(ibpy.InvalidArgument, match=f"^mine, line 3: .*{words}"):
        check_options("mine", f"# a comment\nfdr10 0\n{line}\n".encode())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"qos_sl2vll {LANES}", "unknown key 'qos_sl2vll'; did you mean qos_sl2vl?"),
        ("QOS TRUE", "unknown key 'QOS'; did you mean qos?"),
        ("qos_policy_file mine.conf", "use --qos-policy"),
        ("qos_sl2vl 0,1,2", "the other SLs get VL 0"),
    ],
)
def test_an_option_that_would_be_ignored_is_named(line, words, caplog):
    check_options("mine", f"\n{line}\n".encode())
    (message,) = caplog.messages
    assert message.startswith("mine, line 2: ")
    assert message.endswith(words)


def test_opensms_own_template_passes(tmp_path, caplog):
    command = [ibpy.lab._process.which("opensm"), "-F", "/dev/null", "-c", tmp_path / "template"]
    subprocess.run(command, check=True, capture_output=True)
    check_options("template", (tmp_path / "template").read_bytes() + b'qos "TRUE" # on\n')
    assert caplog.messages == []
