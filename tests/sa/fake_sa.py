"""A subnet administrator on a `MemoryNetwork`, which misbehaves on request."""

import dataclasses
import struct
import time

from ibpy import Gid
from ibpy.mad import Method
from ibpy.sa import MCMemberRecord, NodeRecord, PathRecord

FIRST_GUID = 0x0200_0000_0000_0000
SILENCE = object()


def gid_of(lid):
    return Gid.from_guid(FIRST_GUID + lid)


def reply(request, *records, status=0, rmpp=False):
    stride = -(-records[0].SIZE // 8) if records else 0
    packed = b"".join(record.pack().ljust(8 * stride, b"\0") for record in records)
    return request.response(struct.pack(">20xH10x", stride) + packed, status=status, rmpp=rmpp)


class FakeSA:
    """Knows a path to every LID below 5000, whose SL is `sl`.

    `trick(request)` may return another reply, SILENCE, or None for the usual one.
    """

    def __init__(self, network, lid, *, sl=1):
        self.sl = sl
        self.mlid = 0xC001
        self.trick = lambda request: None
        self.requests, self.times = [], []
        self.members = set()
        self.nodes = []
        self.port = network.attach(lid)
        methods = Method.GET, Method.SET, Method.DELETE, Method.GET_TABLE
        self.agent = self.port.agent(3, 2, methods=methods, on_request=self._on_request)

    def answer(self, request):
        body = request.data[32:]
        if request.attribute == MCMemberRecord.ATTRIBUTE:
            return self._membership(request, MCMemberRecord.unpack(body))
        if request.attribute == NodeRecord.ATTRIBUTE:
            wanted = NodeRecord.unpack(body)
            fields = [name for name in ("description", "node_guid") if getattr(wanted, name)]
            nodes = [
                n for n in self.nodes if all(getattr(n, f) == getattr(wanted, f) for f in fields)
            ]
            return reply(request, *nodes, rmpp=True)
        wanted = PathRecord.unpack(body)
        lid = wanted.dlid or wanted.dgid.guid - FIRST_GUID
        if not 0 < lid < 5000:
            return reply(request, status=0x0300)
        found = {"dgid": gid_of(lid), "dlid": lid, "slid": 2, "sl": self.sl, "mtu": 4, "rate": 7}
        return reply(request, dataclasses.replace(wanted, **found))

    def _membership(self, request, record):
        member = record.mgid, record.join_state
        if request.method == Method.SET:
            self.members.add(member)
        elif member in self.members:
            self.members.remove(member)
        else:
            return reply(request, status=0x0200)
        return reply(request, dataclasses.replace(record, mlid=self.mlid, mtu=4, qkey=0xB1B))

    def _on_request(self, request, source):
        self.requests.append(request)
        self.times.append(time.monotonic())
        self.client = source
        response = self.trick(request) or self.answer(request)
        if response is not SILENCE:
            self.agent.send(response, source)
