"""Module paths of the first release, which keep importing although their code has moved."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

PACKAGE = "ppo_lightning"
MODULES = {
    "capacity": "runtime.capacity",
    "checkpoints": "storage.checkpoints",
    "config_files": "storage.config_files",
    "episodes": "algorithms.episodes",
    "files": "storage.files",
    "module": "algorithms.ppo",
    "moments": "runtime.moments",
    "on_policy": "algorithms.on_policy",
    "optimizers": "updates.optimizers",
    "optimizing": "algorithms.on_policy",
    "processes": "runtime.processes",
    "randomness": "runtime.randomness",
    "recipes": "storage.recipes",
    "resumable": "algorithms.on_policy",
    "rollouts.envpool_backend": "rollouts.backends.envpool",
    "rollouts.in_process": "rollouts.backends.in_process",
    "rollouts.torchrl_backend": "rollouts.backends.torchrl",
    "rollouts.torchrl_specs": "rollouts.backends.torchrl_specs",
    "rollouts.workers": "rollouts.backends.workers",
    "settings": "storage.settings",
    "tables": "storage.tables",
    "trpo": "algorithms.trpo",
    "updates.graph": "runtime.graph",
}
#: For an old module, the names that did not follow it, and where each is now.
NAMES = {
    "config_files": {
        name: f"storage.yaml_text.{name}"
        for name in ("Loader", "MAX_DEPTH", "MAX_VALUES", "SCIENTIFIC")
    },
    "module": {"RESERVED_NAMES": "algorithms.slots.RESERVED_NAMES"},
    "on_policy": {
        "LEARNING_RATE": "algorithms.coefficients.LEARNING_RATE",
        "NUMBERS_PER_PIECE": "agents.base.NUMBERS_PER_PIECE",
    },
    "optimizers": {"require_steerable": "updates.optimizers.require_usable_optimizer"},
    "optimizing": {
        "Optimizing": "algorithms.on_policy.OnPolicy",
        "Part": "runtime.recorded.Part",
        "own_copy": "runtime.recorded.own_copy",
    },
    "processes": {"connect": "runtime.moved.connect", "disconnect": "runtime.moved.disconnect"},
    "rollouts.torchrl_backend": {"IS_INIT": "runtime.moved.IS_INIT"},
    "resumable": {
        "MASK_SOURCES": "algorithms.starting.MASK_SOURCES",
        "Resumable": "algorithms.on_policy.OnPolicy",
        "PRECISIONS": "callbacks.stock.PRECISIONS",
    },
}
#: The key under which the TorchRL back end marked an episode's start. Nothing writes it now.
IS_INIT = "episode_start"


class OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Fills an old module with the new one's names, and only when it is imported."""

    def find_spec(self, fullname: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        package, _dot, old = fullname.partition(".")
        if package == PACKAGE and old in MODULES:
            return importlib.machinery.ModuleSpec(fullname, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.partition(".")[2]
        for name, value in vars(_import(MODULES[old])).items():
            if not name.startswith("__"):
                setattr(module, name, value)
        for name, path in NAMES.get(old, {}).items():
            home, _, new_name = path.rpartition(".")
            setattr(module, name, getattr(_import(home), new_name))


def keep_old_paths() -> None:
    sys.meta_path.append(OldPaths())


def connect(timeout: object) -> None:
    """Processes share through ``torch.distributed``, which needs no connection of ours."""


def disconnect() -> None:
    """See ``connect``."""


def _import(path: str) -> ModuleType:
    return importlib.import_module(f"{PACKAGE}.{path}")
