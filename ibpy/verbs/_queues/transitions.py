"""Explains a refused state change. The device says only EINVAL, so the rules are repeated here."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ibpy._errors import NotSupported, TransitionError
from ibpy.verbs._addressing.ah import UNREACHABLE, UNREACHABLE_HINT
from ibpy.verbs._enums import PortState, QPState, QPType
from ibpy.verbs._queues.qp_attributes import STATE, decode, names_in

if TYPE_CHECKING:
    from ibpy.verbs._queues.qp import QueuePair

RESET, INIT, RTR, RTS, SQD, SQE, ERR = list(QPState)[:7]

_START = {"pkey_index", "port_num", "qkey", "qp_access_flags"}
_RUNNING = {
    "cur_qp_state", "qkey", "qp_access_flags", "alt_path", "path_mig_state", "min_rnr_timer",
    "rate_limit",
}  # fmt: skip
_RELIABILITY = {"timeout", "retry_cnt", "rnr_retry", "max_rd_atomic"}
_RESPONDER = {"max_dest_rd_atomic", "min_rnr_timer"}
_PEER = {"path", "path_mtu", "dest_qp_num", "rq_psn"}

# (from, to): what it needs and what else it allows, over all QP types together.
_RULES: dict[tuple[QPState, QPState], tuple[set[str], set[str]]] = {
    (RESET, INIT): (_START, set()),
    (INIT, INIT): (set(), _START),
    (INIT, RTR): (_PEER | _RESPONDER, {"pkey_index", "qkey", "qp_access_flags", "alt_path"}),
    (RTR, RTS): ({"sq_psn"} | _RELIABILITY, _RUNNING),
    (RTS, RTS): (set(), _RUNNING),
    (RTS, SQD): (set(), {"en_sqd_async_notify"}),
    (SQD, RTS): (set(), _RUNNING),
    (SQD, SQD): (
        set(),
        _START | _RELIABILITY | _RESPONDER | {"path", "alt_path", "path_mig_state"},
    ),
    (SQE, RTS): (set(), {"cur_qp_state", "qkey", "qp_access_flags"}),
    **{(state, RESET): (set(), set()) for state in QPState},
    **{(state, ERR): (set(), set()) for state in QPState if state != RESET},
}
_FOREIGN = {
    QPType.RC: {"qkey"},
    QPType.UC: {"qkey"} | _RELIABILITY | _RESPONDER,
    QPType.UD: {"qp_access_flags", "alt_path", "path_mig_state"}
    | _RELIABILITY
    | _RESPONDER
    | _PEER,
}


class UnsupportedTransition(TransitionError, NotSupported):
    """The step is legal, but this device does not have it."""


def transition_error(qp: QueuePair, attributes: Any, mask: int, code: int) -> TransitionError:
    before = qp.state
    after = QPState(attributes.qp_state) if mask & STATE else before
    port, wanted, given = qp._port, decode(attributes), names_in(mask)
    info = port.query()
    source_index = wanted.sgid_index if "path" in given else qp._gid_index
    sources = [entry for entry in port.gids() if source_index in (None, entry.index)]
    facts = [
        f"port {port.number} is {info.state}",
        f"GID {port.select_gid(index=source_index)}" if sources else "no GID",
        f"MTU {wanted.path_mtu or (qp.path.mtu if qp.path else info.active_mtu)}",
    ]
    if "path" in given or (qp.path and qp.type != QPType.UD):
        with suppress(NotSupported):
            peer = wanted if "path" in given else qp.query()
            lid = f" (LID {peer.dlid})" if peer.dlid else ""
            facts.append(f"peer QP {peer.dest_qp_num:#x} at {peer.dgid}{lid}")

    limits = qp.pd.device.limits
    cause = _broken_rule(qp.type, before, after, given)
    suspects = [
        (code in UNREACHABLE, UNREACHABLE_HINT),
        (wanted.path_mtu > info.active_mtu, f"the port's MTU is only {info.active_mtu}"),
        (
            wanted.max_rd_atomic > limits.max_qp_init_rd_atom,
            f"max_rd_atomic can be at most {limits.max_qp_init_rd_atom}",
        ),
        (
            wanted.max_dest_rd_atomic > limits.max_qp_rd_atom,
            f"max_dest_rd_atomic can be at most {limits.max_qp_rd_atom}",
        ),
        (code == errno.EPERM and "qkey" in given, "a Q_Key with bit 31 set needs CAP_NET_RAW"),
        (wanted.pkey_index >= max(len(port.pkeys()), 1), "pkey_index is beyond the port's table"),
        (info.state != PortState.ACTIVE, "the port is not active"),
        (True, f"the device said: {os.strerror(code)}"),
    ]
    cause = cause or next(reason for applies, reason in suspects if applies)
    kind = UnsupportedTransition if code == errno.EOPNOTSUPP else TransitionError
    return kind(code, f"{qp} cannot go from {before} to {after} ({', '.join(facts)}): {cause}")


def _broken_rule(qp_type: QPType, before: QPState, after: QPState, given: set[str]) -> str | None:
    if (before, after) not in _RULES:
        targets = ", ".join(str(to) for start, to in _RULES if start == before)
        return f"from {before} it can go only to {targets}"
    needed, allowed = (names - _FOREIGN[qp_type] for names in _RULES[before, after])
    faults = [
        f"{fault} {', '.join(sorted(names))}"
        for fault, names in (("needs", needed - given), ("does not take", given - needed - allowed))
        if names
    ]
    return f"that step {' and '.join(faults)}" if faults else None
