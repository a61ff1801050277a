"""The MAD layer and the SA client through the kernel's own umad, on an InfiniBand port.

The lab's preloaded libraries hide that port, so the checks run in a process without them.
"""

import os
import re
import subprocess
import sys

from ibpy import mad
from ibpy.mad import Address, Method
from ibpy.mad._ports import check_access
from ibpy.sa import PathRecord, SAClient
from tests.mad.support import SA, get, records, table_data

PORT = "ibport0:1"
STORAGE_LID = 15


def ask_the_sa():
    with mad.open(PORT) as port, SAClient(port, timeout=30) as sa:
        path = sa.path(STORAGE_LID)
        assert (path.sl, path.sl_source, sa.vl(path)) == (5, "sa", 1)
        assert sa.path(STORAGE_LID, pkey=0x10).sl == 3
        assert sa.get(PathRecord, slid=port.status().lid, dlid=STORAGE_LID, pkey=0xFFFF).sl == 5
        like = sa.join("ff12:401b:ffff::ffff:ffff")
        sa.leave(sa.join("ff12:401b:ffff::77", like=like))


def fetch_long_tables():
    """OpenSM on ibsim sends none, so an agent of ours does: by our RMPP, and by the kernel's."""
    payload = records(500)

    def answer(request, source):
        server.send(request.response(table_data(payload), rmpp=True), source)

    with mad.open(PORT) as port:
        here = Address(port.status().lid)
        for sender, receiver in ("user", "auto"), ("auto", "user"), ("auto", "auto"):
            server = port.agent(*SA, methods=[Method.GET_TABLE], on_request=answer, rmpp=sender)
            with server, port.agent(*SA, rmpp=receiver) as client:
                table = client.request(get(method=Method.GET_TABLE), here, timeout=30, retries=0)
            assert table.rmpp
            assert table.data[32:] == payload


def be_refused_without_root():
    os.seteuid(65534)
    ((port, problem),) = check_access()
    assert port == PORT
    assert re.search('permission denied; run as root, or .*KERNEL=="umad\\*"', problem)


def test_the_kernels_umad():
    lab_only = "LD_", "IBPY_", "SIM_"
    plain = {name: value for name, value in os.environ.items() if not name.startswith(lab_only)}
    subprocess.run([sys.executable, "-m", __name__], env=plain, check=True)


if __name__ == "__main__":
    ask_the_sa()
    fetch_long_tables()
    be_refused_without_root()
