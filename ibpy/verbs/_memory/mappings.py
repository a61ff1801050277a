"""Why the kernel would not pin some memory, from the process's table of mappings."""

from __future__ import annotations

from pathlib import Path

from ibpy._text import printable, quoted


def why_not_pinned(address: int, length: int, writable: bool) -> str:
    """The kernel says only EFAULT."""
    end = address + length
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, rights, _, _, _, *name = line.split(maxsplit=5)
        start, stop = (int(part, 16) for part in span.split("-"))
        if address >= end or start > address:
            break
        if stop > address:
            if cause := _cause(rights, "".join(name), writable):
                return cause
            address = stop
    if address < end:
        return f"nothing is mapped at {address:#x}; for a GPU's memory use pd.register_dmabuf"
    return "a page could not be read in, as in a file mapping that is longer than its file"


def _cause(rights: str, name: str, writable: bool) -> str | None:
    in_memory = name.startswith(("/dev/shm/", "/dev/zero", "/dev/hugepages/", "/memfd:", "/SYSV"))
    if rights[0] != "r":
        return "the memory is mapped without the right to read it"
    if writable and rights[1] != "w":
        return "the memory is mapped read-only; register it without write rights"
    if name.startswith("/dev/") and not in_memory:
        return f"it is the memory of {printable(name)}, not RAM; use pd.register_dmabuf"
    if writable and rights[3] == "s" and name.startswith("/") and not in_memory:
        return (
            f"it is a shared mapping of the file {quoted(name)}, and Linux lets no device write to "
            "pages that a file system writes back; register it without write rights, map it with "
            "ACCESS_COPY, or keep the file in /dev/shm"
        )
    return None
