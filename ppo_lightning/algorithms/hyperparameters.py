"""An algorithm's components and settings as plain data, for loggers and checkpoints."""

import copy
import inspect
from collections.abc import MutableMapping
from typing import TYPE_CHECKING, Any

from ppo_lightning.errors import warn
from ppo_lightning.storage import recipes
from ppo_lightning.storage.descriptions import describe_all

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


class Hyperparameters:
    """Read from the module each time, so that they follow what is assigned to it."""

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self._latest: dict[str, Any] = {}

    def record(self, module: "OnPolicy") -> dict[str, Any]:
        """``arguments`` made the module, and ``settings`` are what it holds now."""
        settings = current_settings(module)
        arguments = {
            name: value
            for name, value in recipes.arguments_of(module).items()
            if name in settings or name not in self.ignored
        }
        record = {"arguments": describe_all(arguments), "settings": describe_all(settings)}
        unsaved = settings.keys() - record["settings"].keys()
        unsaved |= arguments.keys() - settings.keys() - record["arguments"].keys()
        return {"class_path": recipes.class_path(type(module)), "unsaved": sorted(unsaved)} | record

    def plain(self, module: "OnPolicy") -> dict[str, Any]:
        record = self.record(module)
        known = record["arguments"] | record["settings"]
        return {
            name: value
            for name, value in known.items()
            if name not in self.ignored and name not in record["unsaved"]
        }

    def refresh(self, module: "OnPolicy", hparams: MutableMapping[str, Any]) -> None:
        """What a subclass has saved there itself stays, until the module's own value changes."""
        before, self._latest = self._latest, self.plain(module)
        for name in before.keys() - self._latest.keys():
            hparams.pop(name, None)
        for name, value in self._latest.items():
            if name not in hparams or value != before.get(name, value):
                hparams[name] = copy.deepcopy(value)


def current_settings(module: "OnPolicy") -> dict[str, Any]:
    """Each argument of the library's own constructor, as the module holds it now."""
    settings = {}
    for name in inspect.signature(module.stock_class()).parameters:
        attribute = "compile_update" if name == "compile" else name
        if hasattr(module, attribute):
            settings[name] = getattr(module, attribute)
    return settings


def warn_of_edits(module: "OnPolicy") -> None:
    hparams, arguments = module.hparams, describe_all(recipes.arguments_of(module))
    for name, value in describe_all(current_settings(module)).items():
        unedited = (value, arguments.get(name, value))
        shown = hparams.get(name, value)
        # A subclass's save_hyperparameters keeps components themselves, not their descriptions.
        if shown not in unedited and describe_all({name: shown}).get(name, value) not in unedited:
            warn(f"hparams is a record, and editing it changes nothing; set model.{name} instead.")
