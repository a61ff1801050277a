"""A peer written with pyverbs alone. It takes one JSON command a line, and answers each."""

import json
import sys
import time

from pyverbs import addr, cq, device, enums, mr, pd, qp, wr

QKEY = 0x11111111
RIGHTS = enums.IBV_ACCESS_LOCAL_WRITE | enums.IBV_ACCESS_REMOTE_WRITE | enums.IBV_ACCESS_REMOTE_READ


class Peer:
    def __init__(self, name):
        self.context = device.Context(name=name)
        self.pd, self.cq = pd.PD(self.context), cq.CQ(self.context, 16)
        self.mr = mr.MR(self.pd, 65536, RIGHTS)

    def create(self, kind):
        init = qp.QPInitAttr(
            qp_type=kind, scq=self.cq, rcq=self.cq, cap=qp.QPCap(max_send_wr=4, max_recv_wr=4)
        )
        self.qp = qp.QP(self.pd, init)
        gid = self.context.query_gid(1, 1).gid
        return {"gid": gid, "qp_num": self.qp.qp_num, "address": self.mr.buf, "rkey": self.mr.rkey}

    def connect(self, gid, qp_num, psn):
        route = addr.GlobalRoute(dgid=addr.GID(gid), sgid_index=1, hop_limit=64)
        attr = qp.QPAttr(port_num=1)
        attr.ah_attr = vector = addr.AHAttr(gr=route, is_global=1, port_num=1)
        attr.dest_qp_num, attr.rq_psn, attr.qkey = qp_num, psn, QKEY
        attr.path_mtu, attr.qp_access_flags = enums.IBV_MTU_1024, RIGHTS
        attr.max_rd_atomic = attr.max_dest_rd_atomic = 1
        attr.timeout, attr.retry_cnt, attr.rnr_retry, attr.min_rnr_timer = 18, 6, 7, 12
        self.qp.to_rts(attr)
        self.ah, self.peer = addr.AH(self.pd, attr=vector), qp_num

    def fill(self, data):
        self.mr.write(bytes.fromhex(data), len(data) // 2)

    def show(self, length, offset=0):
        return self.mr.read(length, offset).hex()

    def receive(self):
        self.qp.post_recv(wr.RecvWR(num_sge=1, sg=[wr.SGE(self.mr.buf, 65536, self.mr.lkey)]))

    def post(self, opcode, length, address=0, rkey=0):
        piece = wr.SGE(self.mr.buf, length, self.mr.lkey)
        request = wr.SendWR(opcode=getattr(enums, f"IBV_WR_{opcode}"), num_sge=1, sg=[piece])
        if self.qp.qp_type == enums.IBV_QPT_UD:
            request.set_wr_ud(self.ah, self.peer, QKEY)
        else:
            request.set_wr_rdma(rkey, address)
        self.qp.post_send(request)
        return self.complete()

    def complete(self):
        deadline = time.monotonic() + 30
        while not (taken := self.cq.poll(1)[1]) and time.monotonic() < deadline:
            time.sleep(0.002)
        return [taken[0].status, taken[0].byte_len]


if __name__ == "__main__":
    peer = Peer(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), flush=True)
