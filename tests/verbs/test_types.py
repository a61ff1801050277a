"""What a user's type checker and `help` see."""

import inspect
import subprocess
import sys
from pathlib import Path

import ibpy

ROOT = Path(__file__).parents[2]
PROGRAM = """
import numpy
import ibpy

with ibpy.open() as dev:
    cq = dev.create_cq(8)
    qp = dev.alloc_pd().create_qp(ibpy.QPType.RC, send_cq=cq, recv_cq=cq)
    mr = qp.pd.register(numpy.zeros(8))
    qp.post_write([mr[:4], b"tail"], mr.remote[8:], wr_id=1)
    reveal_type(cq.wait(1)[0].status)
    reveal_type([wc.immediate for wc in ibpy.Completions(4)])
    reveal_type(qp.batch([mr[:4]]).post)
    qp.post_recv(b"unregistered")
    qp.post_send(mr, singaled=False)
    qp.modify(retry_count=1)
    ibpy.opne()
"""


def test_a_users_mypy_sees_full_types_with_the_c_methods(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "program.py"]
    lines = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.splitlines()
    assert [
        line.partition("Revealed type is ")[2].replace("builtins.", "") for line in lines[:3]
    ] == [
        '"ibpy.verbs._enums.Status"',
        '"list[int | None]"',
        '"def ()"',
    ]
    assert [line.split(":")[1] for line in lines if ": error:" in line] == ["13", "14", "15", "16"]


def test_the_stub_matches_the_extension():
    command = [sys.executable, "-m", "mypy.stubtest", "--ignore-missing-stub", "ibpy.verbs._ring"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_public_method_has_a_signature_and_a_docstring():
    for name in ibpy.__all__:
        thing = getattr(ibpy, name)
        assert thing.__doc__, name
        for method_name, method in inspect.getmembers(thing, inspect.isroutine):
            inherited = any(hasattr(base, method_name) for base in (int, bytes, OSError))
            if not method_name.startswith("_") and not inherited:
                assert inspect.getdoc(method), f"{name}.{method_name}"
                inspect.signature(method)
