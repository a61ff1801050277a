"""Where a device departs from the suite: by driver or transport, then by test, with the reason.

These are the drivers of Linux 6.12. A test listed here still runs, and is reported as deviating
if it fails. A feature that a device lacks is no deviation: tests ask for theirs with
`pytest.mark.rdma`.
"""

_DONE_WHEN_TCP_HAS_IT = "on iWARP a send or write succeeds once TCP has it, before the peer objects"
_NO_RNR = "iWARP has no RNR retry: a send that finds no receive ends the connection"

DEVIATIONS = {
    "rxe": {
        "test_too_short_a_receive_for_a_datagram_is_a_length_error": (
            "rxe drops the datagram silently and keeps the receive"
        ),
        "test_too_short_a_receive_is_a_length_error_for_the_receiver": "rxe reports LOC_QP_OP_ERR",
        "test_too_short_a_receive_is_an_invalid_request_for_the_sender": "rxe reports REM_OP_ERR",
        "test_a_forbidden_access_raises_an_event_at_its_target": (
            "rxe moves the target to ERR without an event"
        ),
        "test_seven_retries_come_to_an_end": "rxe reads retry_cnt=7 as for ever",
        "test_a_window_opens_nothing_beyond_its_piece": (
            "rxe checks the bounds of the window's region, not of the window"
        ),
        "test_the_receiver_is_told_which_key_was_revoked": (
            "rxe does not set IBV_WC_WITH_INV in the completion"
        ),
    },
    "IWARP": {
        "test_a_send_waits_for_a_late_receive": _NO_RNR,
        "test_a_send_without_a_receive_says_so_once_its_retries_are_used": _NO_RNR,
    },
    "siw": {
        "test_a_bad_key_is_reported_to_the_writer": _DONE_WHEN_TCP_HAS_IT,
        "test_too_short_a_receive_is_an_invalid_request_for_the_sender": _DONE_WHEN_TCP_HAS_IT,
        "test_a_solicited_arming_ignores_other_sends": "siw raises no event for a solicited send",
        "test_a_read_can_be_fenced": "siw refuses a fence on a read",
        "test_an_srqs_limit_can_be_read_back": "siw has no ibv_query_srq",
    },
    "soft": {},
}
