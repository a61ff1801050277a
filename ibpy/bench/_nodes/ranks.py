"""Under srun or mpirun: the ranks find rank 0 and pair up, with no MPI library.

Rank 0 listens, and leaves its address and a random token in a file in the working directory,
which only its owner can read. It then coordinates every pair, so all measure the same cell at once.
"""

import hashlib
import hmac
import json
import os
import platform
import secrets
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy._text import parse_int
from ibpy.bench import _schema
from ibpy.bench._errors import BenchError
from ibpy.bench._nodes.group import NodeGroup, Placement
from ibpy.bench._nodes.protocol import VERSION, Channel
from ibpy.bench._nodes.remote import Address, Handshake, accept, connect, listen, relay

MAX_RANKS = 512

# Rank, size, and the variables that tell one job from another. MPI comes first: an mpirun
# inside a Slurm allocation leaves Slurm's variables set, but they describe its daemons.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    ("PMI_RANK", "PMI_SIZE", ("PMI_KVSNAME", "PMI_JOBID")),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_STEP_ID",)),
)
_RANKS_HERE = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"


@dataclass(frozen=True)
class Job:
    rank: int
    size: int
    identity: str
    one_host: bool

    @property
    def rendezvous_file(self) -> Path:
        return Path(f".ibpy-bench-{hashlib.sha256(self.identity.encode()).hexdigest()[:16]}")


@dataclass(frozen=True)
class _Rendezvous:
    host: str
    port: int
    token: str


def current_job(environment: Mapping[str, str] = os.environ) -> Job | None:
    """The job of which this process is one rank among several, if it is."""
    for rank_name, size_name, identifiers in _LAUNCHERS:
        if rank_name not in environment or size_name not in environment:
            continue
        size = parse_int(size_name, environment[size_name], 1, MAX_RANKS)
        if size == 1:
            return None
        if size % 2:
            raise InvalidArgument(f"ranks work in pairs, so start an even number, not {size}")
        rank = parse_int(rank_name, environment[rank_name], 0, size - 1)
        identity = " ".join(environment.get(name, "") for name in ("SLURM_JOB_ID", *identifiers))
        here = next((environment[name] for name in _RANKS_HERE if name in environment), None)
        one_host = here == str(size) if here else environment.get("SLURM_STEP_NUM_NODES") == "1"
        return Job(rank, size, identity, one_host)
    return None


def pair_up(hosts: Sequence[str]) -> list[int]:
    """Orders the ranks so that neighbours are pairs, on different hosts wherever that can be."""
    ranks = sorted(range(len(hosts)), key=lambda rank: hosts.index(hosts[rank]))
    half = len(ranks) // 2
    return [rank for pair in zip(ranks[:half], ranks[half:], strict=True) for rank in pair]


@contextmanager
def job_group(job: Job, placement: Placement, timeout: float) -> Iterator[NodeGroup]:
    """Rank 0's part: waits for the others, and makes a group of them."""
    with ExitStack() as stack:
        channels = {0: stack.enter_context(placement.node(0, "rank 0"))}
        hosts = {0: platform.node()}
        for channel, handshake in _accept_ranks(job, timeout):
            channel.name = f"rank {handshake.rank} on {handshake.host}"
            channels[handshake.rank] = stack.enter_context(channel)
            hosts[handshake.rank] = handshake.host
        ranks = pair_up([hosts[rank] for rank in range(job.size)])
        yield NodeGroup([channels[rank] for rank in ranks], timeout, ranks)


def _accept_ranks(job: Job, timeout: float) -> Iterator[tuple[Channel, Handshake]]:
    token, awaited = secrets.token_hex(16), set(range(1, job.size))

    def admit(handshake: Handshake) -> bool:
        return (
            hmac.compare_digest(ascii(handshake.token), ascii(token)) and handshake.rank in awaited
        )

    with listen(Address("127.0.0.1" if job.one_host else "0.0.0.0", 0)) as listener:
        listener.settimeout(timeout)
        host = "127.0.0.1" if job.one_host else socket.gethostname()
        try:
            _publish(job.rendezvous_file, _Rendezvous(host, listener.getsockname()[1], token))
            while awaited:
                channel, handshake = accept(listener, admit)
                awaited.remove(handshake.rank)
                yield channel, handshake
        except TimeoutError:
            raise BenchError(
                f"rank {min(awaited)} did not join within {timeout:g} s; all ranks must start in "
                "one shared directory (phase: the handshake)"
            ) from None
        finally:
            job.rendezvous_file.unlink(missing_ok=True)


def _publish(path: Path, rendezvous: _Rendezvous) -> None:
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        json.dump(asdict(rendezvous), file)


def serve_rank(job: Job, placement: Placement, timeout: float) -> None:
    """Every other rank's part: relays between rank 0 and its own node until the run ends."""
    with (
        placement.node(job.rank % 2, f"rank {job.rank}'s node") as node,
        _join(job, timeout) as coordinator,
    ):
        relay(coordinator, node, timeout, trusted=True)


def _join(job: Job, timeout: float) -> Channel:
    deadline = time.monotonic() + timeout
    while True:
        try:  # the file may be missing, half written, or left by an earlier job
            rendezvous = _read_rendezvous(job.rendezvous_file)
            handshake = Handshake(VERSION, job.rank, platform.node(), rendezvous.token)
            return connect(Address(rendezvous.host, rendezvous.port), "rank 0", handshake, timeout)
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                raise BenchError(
                    f"rank {job.rank} did not find rank 0 within {timeout:g} s ({error}); all "
                    "ranks must start in one shared directory (phase: the handshake)"
                ) from None
            time.sleep(0.1)


def _read_rendezvous(path: Path) -> _Rendezvous:
    os.close(os.open(path.parent, os.O_RDONLY))  # makes NFS look for the file again
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user")
        return _schema.parse(_Rendezvous, _schema.loads(file.read(4096)), str(path))
