"""Stands in for QEMU. Each boot takes the next word of $SCRIPT, and is logged in $BOOTS."""

import errno
import os
import re
import sys
import time
from pathlib import Path

from ibpy.lab.vm import _agent as agent

arguments = " ".join(sys.argv)
log = Path(os.environ["BOOTS"])
behaviour = os.environ["SCRIPT"].split()[len(log.read_text().splitlines())]
with log.open("a") as file:
    print(os.getpid(), re.search(r"-accel (\w+)", arguments)[1], file=file)


def say(text):
    print(text, flush=True)


def hang():
    time.sleep(600)


match behaviour:
    case "kvm-works":
        sys.exit("the guest runs")
    case "kvm-hangs":
        say("KVM internal error. Suberror: 1")
        hang()
    case "hang-in-boot":
        hang()
    case "int3-in-boot":
        sys.exit("Oops: int3: 0000 [#1] PREEMPT SMP")
    case "oops-in-boot":
        sys.exit("DEBUG: noise\n" * 100 + os.environ["CAUSE"] + "\nRAX: 0" * 100)

channel = agent.Channel(int(re.search(r"id=agent,fd=(\d+)", arguments)[1]))
channel.send(agent.READY)
channel.receive()
match behaviour:
    case "int3":
        sys.exit("Oops: int3: 0000 [#1] PREEMPT SMP")
    case "pass":
        channel.send(agent.EXITED, b"\0")
    case "not-found":
        channel.send(agent.NOT_STARTED, bytes([errno.ENOENT]))
    case "deaf":
        channel.send(agent.OUTPUT, b"running\n")
    case "obedient":
        channel.send(agent.OUTPUT, b"running\n")
        while (message := channel.receive())[0] != agent.SIGNAL:
            pass
        channel.send(agent.EXITED, bytes([128 + message[1][0]]))
hang()
