"""Signal handlers that a forked child does not inherit."""

import os
import signal
from collections.abc import Callable
from typing import Any


def handle(number: int, handler: Callable[[int, Any], None]) -> Any:
    """As ``signal.signal``. A simulator's child would otherwise outlive its ``terminate``."""
    owner = os.getpid()

    def here_only(number: int, frame: Any) -> None:
        if os.getpid() == owner:
            handler(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    return signal.signal(number, here_only)
