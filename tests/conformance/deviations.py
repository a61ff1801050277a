"""Where a device departs from the suite: by driver, then by test, with the reason.

A test listed here must fail on that device, so an entry cannot outlive its cause. A feature that
a device lacks is no deviation: tests ask for theirs with `pytest.mark.rdma`.
"""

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
        "test_a_window_opens_nothing_beyond_its_piece": (
            "rxe checks the bounds of the window's region, not of the window"
        ),
        "test_the_receiver_is_told_which_key_was_revoked": (
            "rxe does not set IBV_WC_WITH_INV in the completion"
        ),
    },
    "siw": {},
    "soft": {},
}
