"""Stopping a study's run when the study asks, or is gone, however that ended.

The study holds the run's standard input open. It writes to it or closes it to ask, and the system
closes it when the study exits. Unlike a signal, that reaches a process on every system.
"""

import os
import signal
import threading

VARIABLE = "PPO_LIGHTNING_STUDY_RUN"


def in_study() -> bool:
    return VARIABLE in os.environ


def watch() -> None:
    if os.environ.get(VARIABLE) != "1":
        return
    os.environ[VARIABLE] = "watched"  # DDP's other processes stop with this one
    line = os.dup(0)
    with open(os.devnull) as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(line, 1)
        signal.raise_signal(signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
