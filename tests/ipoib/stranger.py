"""A bare UD queue pair beside a link, to send it what no ibpy node would."""

from contextlib import contextmanager

import ibpy
from ibpy.ipoib._wire.addresses import LinkAddress
from tests.ipoib.traffic import PATIENCE

SLOT = 4096 + 40


class Stranger:
    def __init__(self, device, node):
        status = node.interface.status()
        qp_num, gid = status["link_address"].split("@")
        pd, self._cq = device.alloc_pd(), device.create_cq(256)
        self._qp = pd.create_qp(
            ibpy.QPType.UD, send_cq=self._cq, recv_cq=self._cq, qkey=status["qkey"]
        )
        self._to = pd.create_ah(ibpy.Path(dgid=gid)).to(int(qp_num, 16), status["qkey"])
        self._memory = pd.alloc(64 * SLOT)
        for slot in range(64):
            self._qp.post_recv(self._memory[slot * SLOT : (slot + 1) * SLOT], wr_id=slot)
        self.address = LinkAddress(self._qp.qp_num, self._qp.endpoint.gid, flags=0x80)

    def send(self, frame):
        self._qp.post_send(frame, to=self._to)

    def receive(self, frame_type):
        """The next frame of this type."""
        while True:
            (done,) = self._cq.wait(timeout=PATIENCE)
            frame = bytes(self._memory.view[done.wr_id * SLOT :][40 : done.byte_len])
            if done.is_recv and int.from_bytes(frame[:2]) == frame_type:
                return frame


@contextmanager
def stranger(device_name, node):
    with ibpy.open(device_name) as device:
        yield Stranger(device, node)
