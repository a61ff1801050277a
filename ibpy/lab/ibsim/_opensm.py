"""One OpenSM process, on one simulated host."""

from __future__ import annotations

import re
import signal
import subprocess
import time
from collections.abc import Callable
from typing import Self

from ibpy._runtime import deadline_after, time_left
from ibpy.lab._errors import LabError
from ibpy.lab._process import find_program, kill_daemon, spawn_daemon
from ibpy.lab.ibsim._files import OPTIONS, PARTITIONS, QOS_POLICY
from ibpy.lab.ibsim._simulator import DAEMON_TIMEOUT, Simulator

# AC01 says that there is no QoS policy, and AC14 that a rule is for a partition which is not there.
_LOGGED_ERROR = re.compile(r"(?:ERR (?!AC01|AC14)[0-9A-F]{4}|PARSE ERROR).*")
_UNKNOWN_PARTITION = re.compile(r"ERR AC14: pkey (\w+)")


class SubnetManager:
    def __init__(self, simulator: Simulator, host: str, priority: int) -> None:
        program = find_program("opensm", "opensm")
        home = simulator.folder / f"opensm-{priority}"
        home.mkdir()
        self._logs = home / "opensm.log", home / "output.log"
        self._logs[0].touch()
        self._read_up_to = 0
        with self._logs[1].open("wb") as output:
            self._process = spawn_daemon(
                [
                    *(program, "-F", f"../{OPTIONS}", "-P", f"../{PARTITIONS}"),
                    *("-Y", f"../{QOS_POLICY}", "-p", str(priority)),
                    *("-f", self._logs[0], "--dump_files_dir", "."),
                ],
                cwd=home,
                env=simulator.daemon_environment(host) | {"OSM_CACHE_DIR": ".", "OSM_TMP_DIR": "."},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self.pid = self._process.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        kill_daemon(self._process)  # It holds nothing worth saving, and is slow to stop politely.

    def wait_for(self, words: str) -> None:
        self._wait(lambda said: words in said, f"logged '{words}'")

    def unknown_partitions(self) -> list[str]:
        """The P_Keys that the QoS policy has rules for, and the partitions lack."""
        return sorted(set(_UNKNOWN_PARTITION.findall(self._logs[0].read_text(errors="replace"))))

    def sweep(self) -> None:
        """Reloads, and waits until the subnet is set up again."""
        self.has_swept()
        self.reload()
        self._wait(lambda _: self.has_swept(), "finished its sweep")

    def reload(self) -> None:
        self._process.send_signal(signal.SIGHUP)

    def has_swept(self) -> bool:
        """Whether it has set the subnet up again since the last call."""
        self._process.poll()  # One that a test has killed should not linger as a zombie.
        with self._logs[0].open("rb") as log:
            log.seek(self._read_up_to)
            news = log.read()
        self._read_up_to += news.rfind(b"\n") + 1
        return b"SUBNET UP\n" in news

    def _wait(self, is_done: Callable[[str], bool], goal: str) -> None:
        """OpenSM carries on after a mistake in its files, with wrong SLs. That is an error here."""
        deadline = deadline_after(DAEMON_TIMEOUT)
        while True:
            stopped = self._process.poll() is not None
            said = "".join(log.read_text(errors="replace") for log in self._logs)
            if error := _LOGGED_ERROR.search(said):
                raise LabError(f"OpenSM reported {error[0][:300].strip()}")
            if is_done(said):
                return
            if stopped or not time_left(deadline):
                last = said.strip().rpartition("\n")[2][:300]
                raise LabError(f"OpenSM never {goal}; its log ends: {last}")
            time.sleep(0.005)
