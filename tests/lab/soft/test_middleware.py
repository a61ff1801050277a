"""librdmacm's tools, libfabric, UCX and Open MPI, unmodified and with no capabilities."""

import os
import re
import shlex
import subprocess

import pytest

from tests.lab.soft.support import PATIENCE, free_port, need, running
from tests.waiting import eventually

# UCX 1.13 drops IPv4 datagrams, on rxe too, unless its check of the destination GID is off.
UCX = {"UCX_UD_VERBS_ETH_DGID_CHECK": "n", "UCX_TLS": "rc_verbs,ud_verbs,self"}
NO_CAPABILITIES = ["setpriv", "--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]

# The server, the client, and what shows in the client's output that it has worked.
PAIRS = {
    "rping": ("rping -s -a {b} -C 5", "rping -c -I {a} -a {b} -C 5 -V -v", "rdma-ping-4"),
    "ucmatose": ("ucmatose -b {b} -c 8", "ucmatose -b {a} -s {b} -c 8", "return status 0"),
    "udaddy": ("udaddy -b {b}", "udaddy -b {a} -s {b}", "return status 0"),
    "rdma_client": ("rdma_server -s {b}", "rdma_client -s {b}", "end 0"),
    "rstream": (
        "rstream -b {b} -S 4096 -C 10 -I 2 -T v -T b",
        "rstream -s {b} -S 4096 -C 10 -I 2 -T v -T b",
        "custom",
    ),
    "perftest": (
        "ib_write_bw -R -d soft1 -s 4096 -n 100 -F",
        "ib_write_bw -R -d soft0 -s 4096 -n 100 -F {b}",
        r"4096 +100 ",
    ),
    "qperf": ("qperf -lp {port}", "qperf -lp {port} -cm1 -n 100 {b} rc_bw", r"bw += "),
    "libfabric": (
        "fi_pingpong -B {port} -p verbs -e msg -d soft1 -S 1024 -I 10 -c",
        "fi_pingpong -P {port} -p verbs -e msg -d soft1 -S 1024 -I 10 -c {b}",
        r"1k +10 ",
    ),
    "ucx": (
        "env UCX_NET_DEVICES=soft1:1 ucx_perftest -p {port}",
        "env UCX_NET_DEVICES=soft0:1 ucx_perftest -p {port} {b} -t tag_bw -s 65536 -n 100 -w 1",
        r"Final: +100 ",
    ),
}

ALLREDUCE = """
#include <mpi.h>
#include <stdio.h>
enum { COUNT = 20000 };
int main(void)
{
    static int numbers[COUNT];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &numbers[COUNT - 1]);
    numbers[COUNT - 1] += 100;
    MPI_Allreduce(MPI_IN_PLACE, numbers, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("%d\\n", numbers[COUNT - 1]);
    return MPI_Finalize();
}
"""


@pytest.fixture
def env(fabric):
    return os.environ | fabric.environment() | UCX


def command(line, **values):
    words = shlex.split(line.format(a="192.0.2.1", b="192.0.2.2", **values))
    need(words[2] if words[0] == "env" else words[0])
    return words if os.geteuid() else NO_CAPABILITIES + words


def output_if_successful(words, env):
    result = subprocess.run(words, env=env, stdout=subprocess.PIPE, text=True, timeout=PATIENCE)
    return result.returncode == 0 and result.stdout


@pytest.mark.parametrize("name", PAIRS)
def test_client_and_server(fabric, env, name):
    server, client, proof = PAIRS[name]
    port = free_port()
    with running(*command(server, port=port), env=env):
        # Until the server listens, the client is refused and exits.
        said = eventually(lambda: output_if_successful(command(client, port=port), env), PATIENCE)
    assert re.search(proof, said)
    assert fabric.port("soft1").counters()["completions"]


@pytest.mark.parametrize(
    "transport",
    [
        "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any",
        "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm",
    ],
    ids=["ucx", "libfabric"],
)
def test_open_mpi(fabric, env, tmp_path, transport):
    program = tmp_path / "allreduce"
    subprocess.run([need("mpicc"), "-xc", "-", "-o", program], input=ALLREDUCE.encode(), check=True)
    options = "--allow-run-as-root --oversubscribe -n 2 --mca btl self"
    assert output_if_successful([*command(f"mpirun {options} {transport}"), program], env) == (
        "201\n201\n"
    )
    assert sum(port.counters()["rx_bytes"] for port in fabric.ports) > 80000
