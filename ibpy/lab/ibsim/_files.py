"""The lab's working copies of the topology and of OpenSM's files."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ibpy._errors import InvalidArgument
from ibpy._text import quoted
from ibpy.lab.ibsim._options import check_options

TOPOLOGY, PARTITIONS, QOS_POLICY, OPTIONS = (
    "fabric.net", "partitions.conf", "qos-policy.conf", "opensm.conf",
)  # fmt: skip
MAX_FILE_SIZE = 16 << 20

_SHIPPED = Path(__file__).with_name("data")
_ONE_PARTITION = b"Default=0x7fff, ipoib : ALL=full ;\n"
_PARTITION_WITH_SL = re.compile(rb"(?:^|;)[^=:;]*=\s*(\w+)\s*,[^:;]*?\bsl\s*=\s*(\w+)")
_REQUIRED_OPTIONS = b"force_log_flush TRUE\ndaemon FALSE\n"  # the lab reads its log, and ends it


class Files:
    """The shipped partitions and policy name the shipped hosts, so they go only with those."""

    def __init__(
        self,
        folder: Path,
        topology: Path | None,
        partitions: Path | None,
        qos_policy: Path | None,
        options: Path | None,
    ) -> None:
        self._folder = folder
        if not (nodes := _read(topology or _SHIPPED / TOPOLOGY)).strip():
            raise InvalidArgument(f"the topology {quoted(str(topology), 200)} is empty")
        self._write(TOPOLOGY, nodes)
        added = _read(options) if options else b""
        if added:
            check_options(str(options), added)
        self._write(OPTIONS, _read(_SHIPPED / OPTIONS) + added + _REQUIRED_OPTIONS)
        self.has_own_policy = bool(qos_policy)
        if topology:
            self._write(PARTITIONS, _ONE_PARTITION)
        else:
            self._write(PARTITIONS, _read(_SHIPPED / PARTITIONS))
            self._write(QOS_POLICY, _read(_SHIPPED / QOS_POLICY))
        self._has_shipped_policy = not (topology or qos_policy)
        given = {PARTITIONS: partitions, QOS_POLICY: qos_policy}
        self._originals = {name: Path(path).absolute() for name, path in given.items() if path}
        self._copied = {name: _read(path) for name, path in self._originals.items()}
        for name, text in self._copied.items():
            self._copy(name, text)
        self._loaded = self._seen = self._policy()

    def changed(self) -> bool:
        """True once for each edit of the partitions or the policy, original or copy.

        An edit counts when it looks the same twice running, so not while it is half written.
        """
        for name, path in self._originals.items():
            with suppress(OSError, InvalidArgument):
                if path.is_file() and (text := _read(path)) != self._copied[name]:
                    self._copied[name] = text
                    self._copy(name, text)
        previous, self._seen = self._seen, self._policy()
        if self._seen != previous or self._seen == self._loaded:
            return False
        self._loaded = self._seen
        return True

    @contextmanager
    def overriding(self, option: str) -> Iterator[None]:
        """An OpenSM that starts in this block keeps the option until it reloads."""
        options = (self._folder / OPTIONS).read_bytes()
        self._write(OPTIONS, options + f"{option}\n".encode())
        try:
            yield
        finally:
            self._write(OPTIONS, options)

    def _policy(self) -> dict[str, bytes]:
        texts = {}
        for name in PARTITIONS, QOS_POLICY:
            with suppress(FileNotFoundError):
                texts[name] = (self._folder / name).read_bytes()
        return texts

    def _copy(self, name: str, text: bytes) -> None:
        self._write(name, text)
        if name == PARTITIONS and self._has_shipped_policy:
            self._write(QOS_POLICY, _read(_SHIPPED / QOS_POLICY) + _rules_for(text))

    def _write(self, name: str, text: bytes) -> None:
        (self._folder / name).write_bytes(text)


def _rules_for(partitions: bytes) -> bytes:
    """Gives paths their partition's "sl=", which the policy's default level would override."""
    found = _PARTITION_WITH_SL.findall(re.sub(rb"#.*", b"", partitions))
    rules = b"".join(b"any, pkey %s : %s\n" % pair for pair in found)
    return rules and b"qos-ulps\n%send-qos-ulps\n" % rules


def _read(path: Path) -> bytes:
    """ibsim and OpenSM take no BOM, CRLF or no-break space, and need a final newline."""
    name = quoted(os.fspath(path), 200)
    try:
        with Path(path).open("rb") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise InvalidArgument(f"cannot read {name}: {error.strerror}") from None
    if len(text) > MAX_FILE_SIZE:
        raise InvalidArgument(f"{name} is larger than {MAX_FILE_SIZE >> 20} MiB")
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8).replace("\N{NO-BREAK SPACE}".encode(), b" ")
    return b"".join(line + b"\n" for line in text.splitlines())
