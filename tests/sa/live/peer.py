"""The far end of a transfer: swaps endpoints over its standard streams, and reports one message."""

import sys

import ibpy

with ibpy.open() as device:
    pd, cq = device.alloc_pd(), device.create_cq(8)
    qp = pd.create_qp(ibpy.QPType[sys.argv[1]], send_cq=cq, recv_cq=cq, max_recv_wr=4)
    region = pd.alloc(1 << 20)
    qp.post_recv(region)
    endpoint = ibpy.Endpoint.unpack(bytes.fromhex(input()))
    if qp.type is ibpy.QPType.RC:
        qp.connect(endpoint, mtu=int(sys.argv[2]))
    print(qp.endpoint.pack().hex(), flush=True)
    (received,) = cq.wait(1, timeout=60)
    print(received.byte_len, received.sl, flush=True)
