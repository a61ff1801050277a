"""What a process leaves in IBPY_SOFT_TRACE."""

import os
import subprocess
import sys

import pytest

from ibpy import QPState, QPType, Status
from ibpy.lab._pcap import write_pcap
from ibpy.lab.faults import Faults
from ibpy.lab.soft._trace import TRACED_FRAMES, read_traces, remove_finished_traces
from tests.lab.soft.support import need

SENDER = """
import os, sys, ibpy
device = ibpy.open("soft0")
pd, cq = device.alloc_pd(), device.create_cq(512)
pd.create_qp(ibpy.QPType.UD, send_cq=cq, recv_cq=cq).close()
qp = pd.create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
qp.connect(qp.endpoint)
inbox = pd.alloc(4096, ibpy.Access.LOCAL_WRITE | ibpy.Access.REMOTE_WRITE)
for number in range(int(sys.argv[1])):
    qp.post_write(str(number).encode().ljust(1000, b"."), inbox.remote)
    cq.wait(1, check=False)
print(flush=True)
sys.stdin.read()
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def sender(fabric, tmp_path):
    def start(count):
        command = [sys.executable, "-c", SENDER, str(count)]
        env = os.environ | {"IBPY_SOFT_TRACE": str(tmp_path)}
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    return start


def test_queue_pairs_outlast_a_killed_process(sender, tmp_path):
    with Faults("soft0") as faults:
        faults.fail_completion(Status.RETRY_EXC_ERR, after=1)
        with sender(3) as process:
            remove_finished_traces(tmp_path)
            assert [trace.running for trace in read_traces(tmp_path)] == [True]
    (trace,) = read_traces(tmp_path)
    assert (trace.pid, trace.running) == (process.pid, False)
    ud, rc = trace.qps
    assert (ud.type, ud.device, ud.destroyed, ud.first_error) == (QPType.UD, "soft0", True, 0)
    assert (rc.state, rc.dest_qp_num, rc.destroyed) == (QPState.ERR, rc.qp_num, False)
    assert rc.first_error == Status.RETRY_EXC_ERR
    remove_finished_traces(tmp_path)
    assert not any(tmp_path.iterdir())


def test_the_latest_packets_are_kept_once_each(sender, tmp_path):
    with sender(1500):
        pass
    (tmp_path / "not a trace").write_bytes(bytes(100))
    (trace,) = read_traces(tmp_path)
    assert write_pcap(tmp_path / "all.pcap", trace.frames) == TRACED_FRAMES
    assert b"1499..." in sorted(trace.frames)[-2].data
    command = [need("tshark"), "-r", tmp_path / "all.pcap", "-Tfields", "-einfiniband.bth.opcode"]
    write_only, acknowledge = "10", "17"
    opcodes = subprocess.check_output(command, text=True).split()
    assert opcodes == [write_only, acknowledge] * (TRACED_FRAMES // 2)
