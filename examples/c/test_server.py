"""Tests of a C server. Run `pytest`, or for real rxe and siw `ibpy lab run --on vm -- pytest`."""

import select
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

pytestmark = pytest.mark.rdma("rdma_cm")


@pytest.fixture(scope="session")
def programs():
    folder = Path(__file__).parent
    subprocess.run(["flock", ".", "make"], cwd=folder, check=True)  # xdist's workers take turns
    return folder


@contextmanager
def running(*command):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def client(programs, rdma_hosts):
    """A client at the first end, where `faults` acts, of a server at the second."""
    _, far = rdma_hosts
    with running(programs / "server", far.address, "0") as server:
        port = answer(server)
        with running(programs / "client", far.address, port) as client:
            yield client


def answer(process, timeout=60):
    ready, _, _ = select.select([process.stdout], [], [], timeout)
    return process.stdout.readline().strip() if ready else None


def ask(client, line, timeout=60):
    print(line, file=client.stdin)
    return answer(client, timeout)


def test_the_server_answers_in_capitals(client):
    assert ask(client, "hello") == "HELLO"
    client.stdin.close()
    assert client.wait(60) == 0


def test_a_slow_network_only_makes_it_late(client, faults):
    assert ask(client, "connected") == "CONNECTED"
    faults.impair(delay=0.2, reliable=True)
    start = time.monotonic()
    assert ask(client, "late") == "LATE"
    assert time.monotonic() - start >= 0.2


def test_a_message_survives_an_outage(client, faults):
    assert ask(client, "connected") == "CONNECTED"
    faults.impair(drop=1, reliable=True)
    assert ask(client, "anyone?", timeout=0.2) is None
    faults.clear()
    assert answer(client) == "ANYONE?"
