"""One end of an RC exchange in pyverbs. The two ends swap addresses through standard I/O."""

import sys

import pyverbs.enums as e
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

name = sys.argv[1]
context = Context(name=name)
pd, cq = PD(context), CQ(context, 4)
qp = QP(pd, QPInitAttr(qp_type=e.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap()))
outbox, inbox = (MR(pd, 16, e.IBV_ACCESS_LOCAL_WRITE) for _ in range(2))

print(context.query_gid(1, 1), qp.qp_num, flush=True)
gid, qp_num = input().split()
attr = QPAttr()
attr.ah_attr = AHAttr(port_num=1, is_global=1, gr=GlobalRoute(dgid=GID(gid), sgid_index=1))
attr.dest_qp_num, attr.timeout, attr.retry_cnt, attr.rnr_retry = int(qp_num), 20, 7, 7
attr.min_rnr_timer = 12
qp.to_rts(attr)
qp.post_recv(RecvWR(sg=[SGE(inbox.buf, 16, inbox.lkey)], num_sge=1))
print("ready", flush=True)
input()

outbox.write(name, len(name))
qp.post_send(SendWR(sg=[SGE(outbox.buf, len(name), outbox.lkey)], num_sge=1))
statuses = []
while len(statuses) < 2:
    statuses += [wc.status for wc in cq.poll()[1]]
print(statuses, inbox.read(len(name), 0).decode())
