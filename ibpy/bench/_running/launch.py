"""Where the nodes of a run are, and which part this process plays.

on this host     it starts both nodes, and coordinates
in a lab         it starts the lab, and another process in there does that
on two hosts     the client coordinates; the server relays to a node of its own
in a job         rank 0 coordinates; every other rank relays to a node of its own
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ibpy import lab
from ibpy._errors import InvalidArgument
from ibpy.bench._nodes import ranks, remote
from ibpy.bench._nodes.group import NodeGroup, Placement, checked_timeout, local_group
from ibpy.bench._plan import Plan
from ibpy.bench._results.run import Run
from ibpy.bench._results.store import load
from ibpy.bench._running.session import Progress, plan_of, run_with


class Launch:
    """Making one only checks the arguments. Then `measure` if it `coordinates`, or else `serve`."""

    def __init__(
        self,
        fabric: str | None,
        *,
        serve: remote.Address | None,
        peer: remote.Address | None,
        devices: Sequence[str],
        cpus: Sequence[frozenset[int]],
        timeout: float | None,
    ) -> None:
        self._job, self._listen_on, self._peer = ranks.current_job(), serve, peer
        spread = sum(map(bool, (self._job, serve, peer)))
        if spread > 1:
            raise InvalidArgument("use only one of --serve, --peer, and srun or mpirun")
        if (inside := lab.current()) and inside.name == fabric:
            fabric = None
        elif fabric and spread:
            devices, fabric = devices or _devices_in_common(fabric), None
        self._lab_to_start = fabric
        self._placement = Placement(devices, cpus)
        self._timeout = checked_timeout(timeout)

    @property
    def coordinates(self) -> bool:
        return not (self._listen_on or (self._job and self._job.rank))

    def serve(self, say: Callable[[str], object]) -> None:
        """Runs a node for the coordinator, until its run ends."""
        if self._job:
            ranks.serve_rank(self._job, self._placement, self._timeout)
        elif address := self._listen_on:
            remote.serve(
                address, self._placement, self._timeout, lambda at: say(f"serving one run on {at}")
            )

    def measure(
        self,
        plan: Plan | Run,
        output: Path,
        progress: Progress,
        command_in_lab: Callable[[Path], Sequence[str]],
    ) -> Run:
        """`command_in_lab` gives the command that measures the same plan into a file.

        If that command fails it has said why, so this exits with its status.
        """
        if not self._lab_to_start:
            return run_with(self._nodes(plan_of(plan)), plan, output, progress)
        output, fabric = output.resolve(), lab.fabric(self._lab_to_start)
        if status := fabric.run(command_in_lab(output), share=[output.parent], stdout=2):
            raise SystemExit(status)
        return load(output)

    def _nodes(self, plan: Plan) -> AbstractContextManager[NodeGroup]:
        if self._job:
            return ranks.job_group(self._job, self._placement, self._timeout)
        if self._peer:
            return remote.peer_group(self._peer, self._placement, self._timeout)
        return local_group(self._placement, self._timeout, pinned=plan.pinned)


def _devices_in_common(fabric: str) -> Sequence[str]:
    """Separate commands cannot each start a lab, for their labs would not be connected."""
    if fabric not in ("host", "soft"):
        raise InvalidArgument(f"start both ends inside one `ibpy lab run --on {fabric}` instead")
    return ("soft0",) if fabric == "soft" else ()
