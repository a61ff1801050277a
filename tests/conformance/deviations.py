"""Where a device departs from the suite: by driver, then by test, with the reason.

A test listed here must fail on that device, so an entry cannot outlive its cause. A feature that
a device lacks is no deviation: tests ask for theirs with `pytest.mark.rdma`.
"""

DEVIATIONS = {
    "rxe": {},
    "siw": {},
    "soft": {},
}
