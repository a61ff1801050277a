"""Checks a user's opensm.conf. OpenSM carries on after a mistake there, with other settings."""

from __future__ import annotations

import difflib
import logging
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy._text import printable, quoted
from ibpy.lab._process import find_program

_COMPLAINT = re.compile(r"(?:error in field |Cached Option(?: Value)?:? ?)(\w+)\W*(.*)")
_SET_BY_THE_LAB = {"partition_config_file": "--partitions", "qos_policy_file": "--qos-policy"}
_MEANT_AS_FALSE = "false", "no", "off", "0"
_MAX_WARNINGS = 20

_log = logging.getLogger("ibpy.lab")


def check_options(name: str, text: bytes) -> None:
    """Refuses a line that OpenSM would misread, and warns of one that it would ignore.

    An unknown key is only a warning, since the file may come from another version of OpenSM.
    """
    defaults, complaints, unknown = _ask_opensm(text)
    lines = list(_settings(text))
    last = {key: number for number, key, _ in lines}
    warnings = []
    for number, key, value in lines:
        where = f"{name}, line {number}"
        complaint = complaints.get(key, "") if last[key] == number else ""
        if problem := _misreading(key, value, defaults):
            raise InvalidArgument(f"{where}: {problem}")
        if key in unknown:
            likely = difflib.get_close_matches(key[:80].lower(), defaults, 1)
            hint = f"; did you mean {likely[0]}?" if likely else ""
            warnings.append(f"{where}: OpenSM ignores the unknown key {quoted(key)}{hint}")
        elif key in _SET_BY_THE_LAB and value != defaults[key]:
            warnings.append(f"{where}: the lab ignores {key}; use {_SET_BY_THE_LAB[key]}")
        elif complaint == "16 VLs listed":  # "< 16", as it stands there
            warnings.append(f"{where}: {key} lists fewer than 16 VLs, so the other SLs get VL 0")
        elif complaint:
            raise InvalidArgument(f"{where}: OpenSM would misread {key}: {complaint[:200]}")
    for warning in warnings[:_MAX_WARNINGS]:
        _log.warning("%s", printable(warning))


def _misreading(key: str, value: str, defaults: dict[str, str]) -> str | None:
    """What OpenSM gets wrong without a complaint, or with one that does not show the fix."""
    if (joined := re.match(r"(\w+) ?[=:] ?(.*)", f"{key} {value}")) and joined[1] in defaults:
        fixed = quoted(f"{joined[1]} {joined[2].strip()}")
        return f"OpenSM takes only a space between a key and its value; write {fixed}"
    default = defaults.get(key, "")
    if default in ("TRUE", "FALSE") and value != "TRUE" and value.lower() not in _MEANT_AS_FALSE:
        return f"OpenSM would read {key} {quoted(value)} as FALSE; write TRUE or FALSE"
    if default[:1].isdigit() and re.fullmatch("0+[1-7][0-7]+", value):
        return f"OpenSM would read {key} {quoted(value)} as octal; leave out the leading 0"
    return None


def _settings(text: bytes) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each line that has a key."""
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition(b"#")[0].split(None, 1):
            key, *value = (word.decode(errors="replace") for word in words)
            yield number, key, "".join(value).strip().strip("\"'")


def _ask_opensm(text: bytes) -> tuple[dict[str, str], dict[str, str], set[str]]:
    """Its keys with their defaults, its first complaint about each key, and the unknown keys."""
    _, template = _read_back(b"")
    said, _ = _read_back(text + b"qos TRUE\n")  # or it would not look at the QoS tables
    lines = [line for line in said.splitlines() if not re.match(" (Load|Read)ing", line)]
    complaints = {found[1]: found[2] for found in map(_COMPLAINT.search, lines[::-1]) if found}
    unknown = set(re.findall(r'Unrecognized token: "(.*)"', said))
    return {key: value for _, key, value in _settings(template)}, complaints, unknown


def _read_back(text: bytes) -> tuple[str, bytes]:
    """What OpenSM says as it reads these options, and all of its options after that."""
    with tempfile.TemporaryDirectory(prefix="ibpy-opensm-") as folder:
        given, understood = Path(folder, "given"), Path(folder, "understood")
        given.write_bytes(text)
        understood.touch()
        command = find_program("opensm", "opensm"), "--config", given, "--create-config", understood
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        return result.stdout.decode(errors="replace"), understood.read_bytes()
