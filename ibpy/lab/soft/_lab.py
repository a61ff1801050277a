"""`ibpy lab run --on soft`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ibpy.lab._fabric import LocalFabric, lab_environment, option
from ibpy.lab._process import Job, Signals
from ibpy.lab.soft._adapters import ADAPTERS
from ibpy.lab.soft._fabric import SoftFabric


@dataclass(frozen=True, kw_only=True)
class Soft(LocalFabric):
    """A private fabric of embedded devices, in place of the machine's libibverbs."""

    devices: int = option(2, "How many devices the fabric has.")
    like: str | None = option(None, f"Behave as this adapter: {', '.join(ADAPTERS)}.")
    capture: Path | None = option(None, "Write all its traffic to this pcap file.")  # noqa: RUF009

    @contextmanager
    def up(self) -> Iterator[dict[str, str]]:
        with (
            SoftFabric.create(self.devices, like=self.like) as fabric,
            fabric.capture(self.capture) if self.capture else nullcontext(),
        ):
            yield fabric.environment() | lab_environment("soft", [p.name for p in fabric.ports])

    def _run(self, job: Job, signals: Signals) -> int:
        if self.capture and (code := job.exec_error()):  # a typo must not cost an old capture
            return job.not_started(code)
        return super()._run(job, signals)
