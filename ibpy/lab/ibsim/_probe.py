"""A program that prints, as JSON, what ibsim's console does not show about the ports at some LIDs.

It runs as a process of its own because only one started with libumad2sim can send SMPs.
"""

import json
import sys
from contextlib import suppress

from ibpy import mad
from ibpy._errors import Error
from ibpy.mad._internal import smp


def main() -> None:
    found = {}
    with mad.open() as port, port.agent(*smp.LID_ROUTED) as agent:
        for lid in sys.argv[1:]:
            with suppress(Error):
                info = smp.port_info(agent, int(lid))
                pkeys = smp.pkeys(agent, int(lid))
                found[lid] = {"sm_sl": info.sm_sl, "mtu": info.mtu, "pkeys": pkeys}
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
