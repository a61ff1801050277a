"""--serve and --peer, and the ranks of a job. Everything here stays on loopback."""

import json
import os
import shlex
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from ibpy import bench, lab
from ibpy.bench import BenchError, Settings
from ibpy.bench._nodes import protocol
from ibpy.bench._nodes.protocol import VERSION, Request, Setup
from ibpy.bench._nodes.remote import Address, Handshake, connect
from ibpy.bench._plan import Cell
from ibpy.completion import STRATEGIES
from tests.bench.command import BRIEFLY, CQ, ONE_CELL, finished
from tests.waiting import eventually

VERBS = ["--workload=verbs", "--layout=split", "--sender=each"]


@pytest.fixture
def server(start):
    process = start("--serve=127.0.0.1:0", "--device=soft1", "--timeout=10")
    process.address = Address.parse(process.stderr.readline().split()[-1])
    return process


def test_a_run_between_a_server_and_its_peer_despite_strangers(start, server):
    for junk in (
        b"",
        b"GET / HTTP/1.1\r\n\r\n",
        b'{"value": {}}\n',
        b'{"value": {"ibpy_bench": 9}}\n',
    ):
        with socket.create_connection(server.address) as stranger:
            stranger.sendall(junk)
    found = finished(
        start(f"--peer={server.address}", "--json", "--repeats=2", *ONE_CELL, *BRIEFLY)
    )
    assert [node["device"] for node in found["nodes"]] == ["soft0:1", "soft1:1"]
    assert found["results"][0]["packets"] > 0
    assert finished(server).count("dropped a connection") == 4


def test_the_server_listens_only_where_it_was_told(server):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.address.port))


def an_opening(strategy="napi", **settings):
    request = asdict(
        Request(
            "open", setup=Setup(Cell("udp", "split", strategy, "each"), Settings(streams=1), 0, 1)
        )
    )
    request["setup"]["settings"] |= settings
    return request


@pytest.mark.parametrize(
    ("message", "refusal"),
    [
        ({"step": "__init__"}, "not a step of a benchmark"),
        ({"step": "send", "seconds": 1e6}, "seconds must be at most 600"),
        ({"step": "hello", "command": "ls"}, "unknown field 'command'"),
        ({"step": "send", "seconds": 1}, "no trial is open"),
        (an_opening(queue_depth=10**9), "queue depth must be from 64 to 16384"),
        (an_opening(strategy="tests.bench.strategies:Slowed"), "only built-in strategies"),
    ],
)
def test_the_server_takes_only_parameters_within_limits(server, message, refusal):
    with connect(server.address, "the server", Handshake(VERSION), 60) as channel:
        channel.send(message)
        with pytest.raises(BenchError, match=refusal):
            channel.receive(str, 60)
    assert refusal in finished(server, status=1)


def test_a_client_that_dies_in_the_handshake(server):
    with connect(server.address, "the server", Handshake(VERSION), 60):
        pass
    assert "is gone (phase: the handshake)" in finished(server, status=1)


def test_a_server_that_dies_in_the_handshake_or_is_not_there(start):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer = f"--peer=127.0.0.1:{listener.getsockname()[1]}"
        client = start(peer)
        listener.accept()[0].close()
    assert "phase: the handshake" in finished(client, status=1)
    assert "--serve` running there?" in finished(start(peer, "--timeout=1"), status=1)


def await_traffic(soft):
    eventually(lambda: soft.port("soft0").counters()["tx_packets"] >= 100)


@pytest.mark.parametrize(("turn", "strategy"), list(enumerate(STRATEGIES)))
def test_the_survivor_of_a_death_in_mid_run_names_the_phase(start, soft, server, turn, strategy):
    load = ["--seconds=500", "--warmup=0", "--pings=0", "--rate=10M", f"--strategy={strategy}"]
    client = start(f"--peer={server.address}", *VERBS, *load)
    await_traffic(soft)
    victim, survivor = (client, server) if turn % 2 else (server, client)
    victim.kill()
    assert f", verbs split/{strategy}/each" in (errors := finished(survivor, status=1))
    assert "phase: the load" in errors


def test_a_peer_that_freezes_is_given_up(start, soft, server):
    load = ["--seconds=600", "--warmup=600", "--rate=10M", "--timeout=5"]
    client = start(f"--peer={server.address}", *VERBS, *load)
    await_traffic(soft)
    server.send_signal(signal.SIGSTOP)
    assert "did not answer within 5 s" in finished(client, status=1)


def test_a_step_may_outlast_the_limit_on_silence_while_heartbeats_come(monkeypatch):
    monkeypatch.setattr(protocol, "HEARTBEAT_SECONDS", 0.02)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        protocol.Channel(socket.create_connection(listener.getsockname()), "far") as far,
        protocol.Channel(listener.accept()[0], "near") as near,
        ThreadPoolExecutor() as threads,
    ):
        answer = threads.submit(protocol.gather, [far], 60, silence=3)
        with pytest.raises(bench.BenchError, match="within 3.5 s"):
            protocol.gather([near], 3.5)
        near.send("done")
        assert answer.result() == ["done"]


def check_one_result_for_two_pairs(found, folder):
    assert [node["rank"] for node in found["nodes"]] == [0, 2, 1, 3]
    (result,) = found["results"]
    assert len(result["throughput_by_pair"]) == 2
    assert all(result["throughput_by_pair"])
    assert result["latency_us"]["samples"] == 2 * 5
    assert [path.name for path in folder.iterdir()] == ["run.json"]


JOB = ["--json", "--output=run.json", "--repeats=1", *ONE_CELL, *BRIEFLY]


def as_rank(rank, size):
    step = {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NUM_NODES": 1}
    return os.environ | {name: str(value) for name, value in step.items()}


def test_ranks_pair_up_from_slurms_variables(start, tmp_path):
    first, *others = (start(*JOB, env=as_rank(rank, 4)) for rank in range(4))
    found = finished(first)
    assert [finished(other) for other in others] == ["", "", ""]
    check_one_result_for_two_pairs(found, tmp_path)


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="needs Open MPI's mpirun")
def test_four_ranks_under_mpirun(start, tmp_path):
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    loopback = ["--mca", "oob_tcp_if_include", "lo"]
    output, errors = start(*JOB, launcher=[*mpirun, *loopback, "-n", "4"]).communicate(timeout=120)
    assert output, errors
    check_one_result_for_two_pairs(json.loads(output), tmp_path)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_waits_in_vain_says_why(start, tmp_path, rank):
    errors = finished(start("--timeout=0.5", env=as_rank(rank, 2)), status=1)
    assert "one shared directory" in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.soak
def test_between_two_guests(tmp_path):
    ibpy = shlex.join(CQ)
    client = f"--peer $IBPY_LAB_PEER --output run.json --repeats 1 {shlex.join(ONE_CELL)}"
    client += " --workload udp --workload tcp --workload verbs"
    script = f"if [ $IBPY_LAB_GUEST = 0 ]; then {ibpy} {client}; "
    script += f"else {ibpy} --serve $IBPY_LAB_ADDRESS; fi"
    assert lab.fabric("vm", guests=2).run(["sh", "-c", script], cwd=tmp_path, timeout=900) == 0
    run = bench.load(tmp_path / "run.json")
    assert [node.host for node in run.nodes] == ["guest0", "guest1"]
    assert [trial.packets > 0 for trial in run.trials] == [True] * 3
