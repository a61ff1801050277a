"""Moves a NumPy array into another process's array by RDMA write, with no copy. In two terminals:

    python examples/numpy_write.py receive 192.0.2.2:7471
    python examples/numpy_write.py send 192.0.2.2:7471

Without RDMA hardware, use 127.0.0.1:7471 and set IBPY_DEVICE=soft0 in both.
"""

import argparse
import struct
import sys

import numpy as np

import ibpy
import ibpy.cm

SHAPE = struct.Struct("!II")
MOST_ELEMENTS = 2**20


def make_room(conn: ibpy.cm.Connection) -> None:
    """Reads the shape from the sender's private data, and replies with where to write."""
    rows, columns = SHAPE.unpack(conn.private_data)
    if not 0 < rows * columns <= MOST_ELEMENTS:
        raise ibpy.cm.Reject(f"send 1 to {MOST_ELEMENTS} elements")
    array = np.zeros((rows, columns), np.float32)
    region = conn.pd.register(array, ibpy.Access.REMOTE_WRITE)
    conn.context = array, region
    conn.reply = region.remote.pack()
    conn.qp.post_recv(conn.pd.alloc(4))


def receive(address: str) -> None:
    with ibpy.cm.listen(address, setup=make_room) as listener:
        print("listening on {}:{}".format(*listener.address), flush=True)
        with listener.accept() as conn:
            conn.recv_cq.wait()
            array, _ = conn.context
            print(f"received {array.shape}, sum {array.sum(dtype=np.float64):.0f}")
            conn.wait_disconnect()  # leaving first could cut off the sender's acknowledgement


def send(address: str) -> None:
    array = np.arange(512 * 512, dtype=np.float32).reshape(512, 512)
    with ibpy.cm.connect(address, private_data=SHAPE.pack(*array.shape)) as conn:
        conn.qp.post_write(conn.pd.register(array), ibpy.RemoteRegion.unpack(conn.private_data))
        conn.qp.post_send(b"done")  # a write is silent; this arrives after it
        conn.send_cq.wait(2, timeout=30)
        print(f"sent {array.shape}, sum {array.sum(dtype=np.float64):.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["receive", "send"])
    parser.add_argument("address", metavar="HOST:PORT")
    args = parser.parse_args()
    try:
        (receive if args.role == "receive" else send)(args.address)
    except ibpy.Error as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
