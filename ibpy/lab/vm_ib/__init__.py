"""The ibsim lab inside a guest, with Linux's own IPoIB driver on one of its ports.

ib_ipoib, ib_sa, ib_umad        ibpy and other programs
           |                               |
      ibport.c    <-> _bridge.py -> the embedded fabric (datagrams) and ibsim (MADs) <- OpenSM
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING

from ibpy.lab._errors import LabError
from ibpy.lab._process import Job, Signals
from ibpy.lab.ibsim._fabric import SubnetOptions, sysfs_copies_removed
from ibpy.lab.vm import VM

if TYPE_CHECKING:
    from ibpy.lab.vm._image import Image
    from ibpy.lab.vm._kernel import Source

__all__ = ["VMIB"]


@dataclass(frozen=True, kw_only=True)
class VMIB(VM, SubnetOptions):
    """Runs the command as root in a guest, where Linux's ib0 is up on the port of node1."""

    guests: int = field(default=1, init=False)

    def _run(self, job: Job, signals: Signals) -> int:
        with sysfs_copies_removed(job.cwd):
            return super()._run(job, signals)

    def _image(self, source: Source) -> Image:
        from ibpy.lab.vm._image import with_module

        image = super()._image(source)
        if "ib_ipoib.ko" not in image.modules:
            raise LabError("the kernel has no module ib_ipoib; name another with --kernel")
        return with_module(image, source, Path(__file__).with_name("data") / "ibport")

    def _set_up_command(self) -> list[str]:
        options = {option.name: getattr(self, option.name) for option in fields(SubnetOptions)}
        return [
            sys.executable,
            "-m",
            f"{__name__}._set_up",
            json.dumps(options, default=os.path.abspath),
        ]


FABRIC = VMIB
