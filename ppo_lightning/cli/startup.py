"""Importing a command's code, in less time than the plain way takes."""

import atexit
import gc
import importlib
import sys
from types import ModuleType


def import_command(module: str, needs_lightning: bool = True) -> ModuleType:
    if "torch" in sys.modules or not needs_lightning:  # another program's imports are its affair
        return importlib.import_module(module)
    # The collector would walk a million new objects again and again.
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or extensions report their frozen objects as leaks
        gc.enable()
