"""Prints nanoseconds per 64-byte signaled send, posted and polled, for the binding named.

It runs on the null device, under whichever Python has that binding, so it imports nothing else.
"""

import ctypes
import itertools
import json
import sys
import timeit
from typing import Any

CHAIN = 64
Cases = tuple[dict[str, Any], dict[str, str]]


def pyverbs() -> Cases:
    from pyverbs import cq, device, enums, mr, pd, qp, wr

    context = device.Context(name="null0")
    domain, queue = pd.PD(context), cq.CQ(context, 256)
    region = mr.MR(domain, 4096, enums.IBV_ACCESS_LOCAL_WRITE)
    pair = qp.QP(domain, qp.QPInitAttr(qp_type=enums.IBV_QPT_RC, scq=queue, rcq=queue))
    fresh = "wr.SendWR(num_sge=1, sg=[wr.SGE(address, 64, key)])"
    names = {"wr": wr, "address": region.buf, "key": region.lkey, "keep": region}
    one, *chain = (eval(fresh, names) for _ in range(CHAIN + 1))
    for request, following in itertools.pairwise(chain):
        request.next_wr = following
    return names | {"pair": pair, "queue": queue, "one": one, "chain": chain}, {
        "prebuilt": "pair.post_send(one); got = queue.poll(1)[0]",
        "fresh": f"pair.post_send({fresh}); got = queue.poll(1)[0]",
        "batch": "pair.post_send(chain[0]); got = queue.poll(64)[0]",
        "empty": "got = queue.poll(1)[0]",
    }


def ibverbs() -> Cases:
    import ibverbs as ib

    context = ib.get_device_list()[0].open()
    domain, queue, memory = (
        context.alloc_pd(),
        context.create_cq(256),
        ctypes.create_string_buffer(4096),
    )
    region = domain.reg_mr(ctypes.addressof(memory), 4096, ib.AccessFlags.LOCAL_WRITE)
    pair = domain.create_qp(ib.QPInitAttr(send_cq=queue, recv_cq=queue, qp_type=ib.QPType.RC))
    fresh = "ib.SendWR(wr_id=1, sg_list=[ib.SGE(region, 64)], opcode=send, send_flags=signaled)"
    write = fresh.replace("opcode=send", "opcode=write, remote_addr=4096, rkey=7")
    names = {
        "write": ib.WROpcode.RDMA_WRITE,
        "ib": ib,
        "region": region,
        "send": ib.WROpcode.SEND,
        "signaled": ib.SendFlags.SIGNALED,
    }
    chain = [eval(fresh, names) for _ in range(CHAIN)]
    return names | {
        "pair": pair,
        "queue": queue,
        "one": chain[0],
        "chain": chain,
        "keep": memory,
    }, {
        "prebuilt": "pair.post_send(one); got = len(queue.poll(1))",
        "fresh": f"pair.post_send({fresh}); got = len(queue.poll(1))",
        "write": f"pair.post_send({write}); got = len(queue.poll(1))",
        "batch": "pair.post_send(chain); got = len(queue.poll(64))",
        "empty": "got = len(queue.poll(1))",
    }


def ibpy() -> Cases:
    import ibpy

    device = ibpy.open("null0")
    domain, queue = device.alloc_pd(), device.create_cq(256)
    region = domain.register(bytearray(4096))
    pair = domain.create_qp(ibpy.QPType.RC, send_cq=queue, recv_cq=queue)
    pair.connect(pair.endpoint)
    names = {"pair": pair, "queue": queue, "region": region, "one": region[:64]}
    names["remote"] = ibpy.RemoteRegion(4096, 4096, 7)
    return names | {"chain": pair.batch([region[:64]] * CHAIN), "done": ibpy.Completions(CHAIN)}, {
        "prebuilt": "pair.post_send(one); got = len(queue.poll(1))",
        "fresh": "pair.post_send(region[:64], wr_id=1); got = len(queue.poll(1))",
        "write": "pair.post_write(region[:64], remote[:64], wr_id=1); got = len(queue.poll(1))",
        "batch": "chain.post(); got = queue.poll_into(done)",
        "empty": "got = len(queue.poll(1))",
    }


def best_time(statement: str, names: dict[str, Any], messages: int) -> float:
    exec(statement, names)
    if names["got"] != messages:
        sys.exit(f"{statement} gave {names['got']} completions, not {messages}")
    rounds = 20_000 // (messages or 1)
    best = min(timeit.repeat(statement, globals=names, number=rounds, repeat=25))
    return best / rounds / (messages or 1) * 1e9


if __name__ == "__main__":
    scope, cases = {"pyverbs": pyverbs, "ibverbs": ibverbs, "ibpy": ibpy}[sys.argv[1]]()
    counts = {"prebuilt": 1, "fresh": 1, "write": 1, "batch": CHAIN, "empty": 0}
    print(json.dumps({case: best_time(cases[case], scope, counts[case]) for case in cases}))
