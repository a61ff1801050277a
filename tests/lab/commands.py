"""Running `ibpy lab run` as a user would, and watching processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

from tests.waiting import eventually

LAB_RUN = [sys.executable, "-m", "ibpy", "lab", "run"]

# siw can overlook a connection's first message (docs/limits.md). Only that hang gets another try.
RPING_PATIENTLY = """rping_patiently() {
    for _ in 1 2 3; do timeout 15 rping "$@"; status=$?; [ $status = 124 ] || break; done
    return $status
}
"""


def lab_run(*arguments, **options):
    options.setdefault("input", b"")
    return subprocess.run([*LAB_RUN, *arguments], capture_output=True, **options)


def children(pid):
    """The processes whose parent is `pid`."""
    pids = (int(folder.name) for folder in Path("/proc").glob("[0-9]*"))
    return [child for child in pids if _status(child)[1:2] == [str(pid)]]


def signal_another_thread(pid, number):
    """The kernel may pick any thread, and does pick another when two signals come together."""
    tasks = Path(f"/proc/{pid}/task")
    threads = eventually(lambda: {int(task.name) for task in tasks.iterdir()} - {pid})
    time.sleep(0.5)  # for the main thread to fall asleep
    os.kill(min(threads), number)


def is_running(pid):
    return _status(pid)[:1] not in ([], ["Z"])


def _status(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def write_program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
