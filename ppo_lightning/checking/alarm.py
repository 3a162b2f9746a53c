"""Interrupting a simulator that does not return."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType


class TimeIsUp(BaseException):
    """Its text is the line that was running. As with Ctrl-C, ``except Exception`` lets it by."""


@contextmanager
def alarm(deadline: float) -> Iterator[None]:
    """Raise ``TimeIsUp`` at this ``time.monotonic()``, where a timer's signal is to be had."""
    if not _timer_is_free():
        yield
        return
    before = signal.signal(signal.SIGALRM, _ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, max(deadline - time.monotonic(), 1e-3))
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _timer_is_free() -> bool:
    if not hasattr(signal, "setitimer") or threading.current_thread() != threading.main_thread():
        return False
    return signal.getitimer(signal.ITIMER_REAL)[0] == 0


def _ring(number: int, frame: FrameType | None) -> None:
    assert frame is not None
    code = frame.f_code
    raise TimeIsUp(f"{code.co_name} ({Path(code.co_filename).name}, line {frame.f_lineno})")
