"""Result files: written whole or not at all, and checked when they are read."""

import hashlib
import json
import os
import re
import shutil
from dataclasses import fields
from pathlib import Path

from ibpy._errors import InvalidArgument, system_errors
from ibpy._text import format_size, quoted
from ibpy.bench import _schema
from ibpy.bench._errors import BenchError
from ibpy.bench._results.run import Run
from ibpy.bench._results.summary import FORMAT, Document, summarize

MAX_FILE_SIZE = 256 << 20


def document(run: Run) -> Document:
    """The run as `ibpy bench cq --json` prints it and as `save` stores it."""
    summary = summarize(run)
    return summary | {"checksum": _checksum(json.dumps(summary, allow_nan=False))}


def save(run: Run, path: str | os.PathLike[str]) -> None:
    with system_errors("cannot write a result file"):
        write_atomically(Path(path), json.dumps(document(run), allow_nan=False) + "\n")


def load(path: str | os.PathLike[str]) -> Run:
    """Raises BenchError, naming the cause, if the file is not as ibpy wrote it."""
    with system_errors("cannot read a result file"), Path(path).open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    try:
        return _parse(data)
    except (BenchError, InvalidArgument) as error:
        raise BenchError(f"{os.fspath(path)}: {error}") from None


def _parse(data: bytes) -> Run:
    if len(data) > MAX_FILE_SIZE:
        raise BenchError(f"a result file has at most {format_size(MAX_FILE_SIZE)}")
    try:
        stored = _schema.loads(data)
    except ValueError as error:
        raise BenchError(_why_not_json(data, error)) from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(stored, dict) or type(version) is not int:
        raise BenchError("it is not a result of `ibpy bench cq`: it has no format number")
    if version > FORMAT:
        raise BenchError(
            f"it has format {quoted(version)}, from a newer version of ibpy than this one, "
            f"which reads up to format {FORMAT}; upgrade ibpy"
        )
    if "runs" in stored:
        raise BenchError("it is a comparison from `ibpy bench report`; give the runs' own files")
    if stored.pop("checksum", None) != _checksum(json.dumps(stored)):
        raise BenchError("it was edited after it was written: its checksum does not match")
    return _schema.parse(
        Run, {f.name: stored[f.name] for f in fields(Run) if f.name in stored}, "run"
    )


def _why_not_json(data: bytes, error: ValueError) -> str:
    text = data.removeprefix(b"\xef\xbb\xbf").strip()
    if not text:
        return "it is empty"
    if not text.startswith(b"{"):
        return "it is not a result of `ibpy bench cq`: it is not a JSON object"
    if text.count(b"{") > text.count(b"}"):
        return f"it is cut short: the JSON ends after {len(data)} bytes"
    return f"it was edited or damaged, and is no longer valid JSON: {error}"


def _checksum(text: str) -> str:
    """Of the content, not of its spelling: layout, key order and 1.0 for 1 make no difference."""
    content = json.dumps(json.loads(text, parse_int=float), sort_keys=True)
    return "sha256:" + hashlib.sha256(content.encode()).hexdigest()


def require_writable(path: Path) -> None:
    """Fails before a run, rather than after it."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise InvalidArgument(f"cannot write {path}: it is not a regular file")
    if path.exists() and any(map(path.samefile, _own_streams())):
        raise InvalidArgument(f"cannot write {path}: this command's own output goes there")
    if not folder.is_dir():
        raise InvalidArgument(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise InvalidArgument(f"cannot write {path}: permission denied")


def _own_streams() -> list[Path]:
    return [stream for number in (1, 2) if (stream := Path(f"/proc/self/fd/{number}")).exists()]


def holds_results(path: Path) -> bool:
    """Whether it begins as `save` writes, however the rest of it is."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return bool(re.match(rb'\s*\{\s*"format"\s*:', file.read(64)))


def write_atomically(path: Path, text: str) -> None:
    """A reader, or a crash, finds the old file or the new one and never a part."""
    require_writable(path)
    target = path.resolve()
    temporary = target.with_name(f".ibpy-{os.urandom(6).hex()}.part")
    try:
        with temporary.open("x", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
    finally:
        temporary.unlink(missing_ok=True)
