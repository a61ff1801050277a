"""MADs and addresses that the tests share."""

import random

from ibpy.mad import Mad, Method

SA = 0x03, 2
SA_HEADERS = bytes(32)
"""The RMPP header and the SA header, which precede an SA MAD's records."""
PATH_RECORD = 0x35


def get(tid=None, method=Method.GET, data=b""):
    return Mad(*SA, method, PATH_RECORD, data, tid=tid)


def records(count, seed=0):
    return random.Random(seed).randbytes(64 * count)


def table_data(payload):
    """With the stride of a PathRecord in the SA header."""
    return SA_HEADERS[:20] + (8).to_bytes(2) + SA_HEADERS[22:] + payload
