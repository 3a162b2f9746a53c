"""Importing a command's code, in less time and memory than the plain way takes."""

import gc
import importlib
import importlib.util
import sys
from types import ModuleType, SimpleNamespace
from typing import Any


def import_command(module: str, needs_lightning: bool) -> ModuleType:
    if "torch" in sys.modules:  # called from another program, whose imports are its own affair
        return importlib.import_module(module)
    # The collector would walk a million new objects again and again, and once more at exit.
    gc.disable()
    try:
        if needs_lightning:
            _import_torchmetrics()
            _import_torchrl()
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _import_torchmetrics() -> None:
    """Lightning needs it, and it loads scipy.signal (60 MB) only to look for one old name."""
    scipy: Any = importlib.import_module("scipy")
    stand_in: Any = SimpleNamespace(hamming=None)
    sys.modules["scipy.signal"] = scipy.signal = stand_in
    try:
        importlib.import_module("torchmetrics")
    finally:
        del sys.modules["scipy.signal"], scipy.signal


def _import_torchrl() -> None:
    """It loads MuJoCo (17 MB) only to look for a subpackage, which an empty module also shows."""
    spec = importlib.util.find_spec("mujoco")
    if spec is None or "mujoco" in sys.modules:
        return
    stand_in: Any = importlib.util.module_from_spec(spec)

    def withdraw() -> None:
        if sys.modules.get("mujoco") is stand_in:
            del sys.modules["mujoco"]

    def from_real(name: str) -> Any:
        withdraw()
        return getattr(importlib.import_module("mujoco"), name)

    stand_in.__getattr__ = from_real
    sys.modules["mujoco"] = stand_in
    try:
        importlib.import_module("torchrl.collectors")
    finally:
        withdraw()
