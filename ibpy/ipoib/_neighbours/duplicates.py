"""Which of our addresses another node has too (RFC 5227 and RFC 4862). No I/O and no clock.

An address is in use while it is checked. One that turns out to be a duplicate is probed for until
its owner falls silent.
"""

from __future__ import annotations

from ibpy.ipoib._wire.addresses import IP

PROBES = 3
PROBE_SECONDS = 1.0


class DuplicateDetection:
    def __init__(self) -> None:
        self.duplicates: set[IP] = set()
        self._checks: dict[IP, tuple[int, float]] = {}  # probes left, and when the next is due

    def start(self, ip: IP, *, now: float) -> None:
        """The caller sends the first probe."""
        self._checks[ip] = PROBES - 1, now + PROBE_SECONDS

    def forget(self, ip: IP) -> None:
        self._checks.pop(ip, None)
        self.duplicates.discard(ip)

    def claimed(self, ip: IP) -> bool:
        """Another node says that it has `ip`. True if that makes it a duplicate."""
        if ip not in self._checks:
            return False
        self._checks[ip] = PROBES, self._checks[ip][1]
        is_new = ip not in self.duplicates
        self.duplicates.add(ip)
        return is_new

    def expire(self, *, now: float) -> tuple[list[IP], list[IP]]:
        """The addresses to probe for, and the duplicates that are ours after all."""
        probes, freed = [], []
        for ip, (left, due) in list(self._checks.items()):
            if due > now:
                continue
            if left:
                self._checks[ip] = left - 1, now + PROBE_SECONDS
                probes.append(ip)
                continue
            if ip in self.duplicates:
                freed.append(ip)
            self.forget(ip)
        return probes, freed
