"""Ways to handle completions: how CQs are laid out, who polls them, and how sends are posted.

An `Engine` combines a layout, a strategy and a sender around one handler. The strategies are
user-space analogues of the Linux kernel's: an "interrupt" is an event on a completion channel.
"""

from ibpy.completion._engine import (
    DEFAULT_LAYOUT,
    DEFAULT_SENDER,
    DEFAULT_STRATEGY,
    Counters,
    Engine,
)
from ibpy.completion._layouts import LAYOUTS, Layout, Shared, Split, SplitLazy
from ibpy.completion._queue import Queue
from ibpy.completion._senders import SENDERS, Batched, Each, Sender
from ibpy.completion._source import Source, Transmit
from ibpy.completion._strategies import (
    STRATEGIES,
    Adaptive,
    Busy,
    Interrupt,
    Napi,
    Softirq,
    Strategy,
    Tasklet,
)

__all__ = [
    "DEFAULT_LAYOUT",
    "DEFAULT_SENDER",
    "DEFAULT_STRATEGY",
    "LAYOUTS",
    "SENDERS",
    "STRATEGIES",
    "Adaptive",
    "Batched",
    "Busy",
    "Counters",
    "Each",
    "Engine",
    "Interrupt",
    "Layout",
    "Napi",
    "Queue",
    "Sender",
    "Shared",
    "Softirq",
    "Source",
    "Split",
    "SplitLazy",
    "Strategy",
    "Tasklet",
    "Transmit",
]
