"""Runs the tests of native/ring and native/packet again, under AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.lab.soft.support import need

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MODULES = {"ring": "ibpy.verbs._ring", "packet": "ibpy.ipoib._packet"}
SUITES = {
    "ring": [
        "ibpy/_conformance",
        "tests/verbs/test_accounting.py",
        "tests/verbs/test_errors.py",
        "tests/verbs/test_teardown.py",
        "-k=not leaves_memory",  # AddressSanitizer keeps freed memory on purpose
    ],
    "packet": [
        "tests/ipoib/test_offloads.py",
        "tests/fuzz/test_targets.py",
        "tests/ipoib/test_link.py::test_20_mb_arrive_intact",
        "tests/ipoib/test_link.py::test_udp_that_the_host_leaves_to_us_to_segment",
        "tests/ipoib/test_datagram.py::test_bad_frames_are_dropped_and_counted",
        "tests/ipoib/test_datagram.py::test_a_full_send_queue_resumes_with_no_inbound_packet",
        "tests/ipoib/test_connected.py::test_the_largest_packet_crosses_whole",
        "tests/ipoib/test_connected.py::test_credits_keep_floods_both_ways_within_the_receives",
        "tests/ipoib/test_connected.py::test_a_broken_connection_is_made_again_under_a_transfer",
    ],
}

# Each forges a length inside an object, and has the extension read past the end.
OVERRUNS = {
    "ring": "done = ibpy.Completions(1); forge(done, 4, 2); done[1]",
    "packet": "data = bytes(64); forge(data, 2, 80); ibpy.ipoib._packet.checksum(data)",
}
FORGE = """
import ctypes, ibpy, ibpy.ipoib._packet
def forge(victim, word, value):
    ctypes.cast(id(victim), ctypes.POINTER(ctypes.c_size_t))[word] = value
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with sanitized builds in place of the two extensions."""
    folder, gcc = tmp_path_factory.mktemp("sanitized"), need("gcc")
    shutil.copy(HERE / "sitecustomize.py", folder)
    flags = ["-std=gnu11", "-Og", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    flags += ["-shared", "-fPIC", "-fvisibility=hidden", "-DPy_LIMITED_API=0x030B0000"]
    flags += [f"-I{ROOT}/native", f"-I{sysconfig.get_path('include')}"]
    builds = [
        subprocess.Popen([gcc, *flags, *ROOT.glob(f"native/{part}/*.c"), f"-o{folder}/{name}.so"])
        for part, name in MODULES.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]
    runtime = subprocess.check_output([gcc, "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {
        "LD_PRELOAD": runtime,
        "PYTHONPATH": str(folder),
        "PYTHONMALLOC": "malloc",  # so that each object has guards around it
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",  # Python leaks at exit
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # Sanitizers older than the kernel cannot cope with its address randomisation.
    steady = [] if subprocess.call(["sh", "-c", "setarch -R true"]) else ["setarch", "-R"]

    def run(*arguments):
        command = [*steady, sys.executable, *arguments]
        return subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("part", MODULES)
def test_the_sanitizers_find_nothing(python, part):
    # With the usual capture, a report would die with the process that it ends.
    result = python("-m", "pytest", "-qx", "--capture=sys", "--rdma-device=soft0", *SUITES[part])
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("part", MODULES)
def test_the_sanitizers_would_find_an_overrun(python, part):
    result = python("-c", FORGE + OVERRUNS[part])
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr
    assert f"native/{part}/" in result.stderr
