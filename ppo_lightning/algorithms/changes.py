"""What a callback changes while a run goes on: the optimiser follows it, and so does a resume."""

from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from ppo_lightning.algorithms.hyperparameters import current_settings
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.storage.descriptions import describe_all
from ppo_lightning.updates import optimizers

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


class Changes:
    def __init__(self) -> None:
        #: The settings, and which parameters were frozen, when the run first began.
        self.at_start: dict[str, Any] | None = None
        self.saved_groups: list[list[str | None]] | None = None
        self.offered: set[nn.Parameter] = set()
        #: Parameters that were new when the checkpoint was saved, and so in none of its groups.
        self.not_yet_offered: list[str] = []
        self.maker: Any = None
        self.learning_rate: float | None = None

    def start(self, module: "OnPolicy") -> None:
        self.at_start = self.at_start or _situation(module)
        named = dict(module.named_parameters())
        self.offered = _trainable(module) - {named.get(name) for name in self.not_yet_offered}
        self.maker = getattr(module, "optimizer", None)  # an OnPolicy need not have these
        self.learning_rate = getattr(module, "learning_rate", None)

    def update_optimizer(self, module: "OnPolicy") -> None:
        """Take in parameters that are new or thawed, and let go of a replaced component's."""
        if module.optimizer is not self.maker:
            module.trainer.strategy.optimizers = [module.configure_optimizers()]
            self.start(module)
        optimizer, trainable = module.trainer.optimizers[0], _trainable(module)
        if module.learning_rate != self.learning_rate:
            self.learning_rate = module.learning_rate
            if not optimizers.follows_learning_rate(optimizer):
                warn("The new learning_rate has no effect: each group has a rate of its own.")
        if trainable == self.offered:
            return
        _remove(optimizer, self.offered - set(module.parameters()))
        new = trainable - self.offered - set(optimizers.all_parameters(optimizer))
        self.offered, self.not_yet_offered = trainable, []
        if new and "role" not in optimizer.param_groups[0]:
            warn(
                "Some parameters are new or thawed, and will not train: your configure_optimizers "
                "did not have them. Add them with optimizer.add_param_group."
            )
            return
        in_order = [parameter for parameter in module.parameters() if parameter in new]
        for group in optimizers.groups_by_role(set(module.agent.actor_parameters()), in_order):
            alike = [each for each in optimizer.param_groups if each.get("role") == group["role"]]
            if alike:
                alike[0]["params"] += group["params"]
            else:
                optimizer.add_param_group(group)

    def record(self, module: "OnPolicy") -> dict[str, Any]:
        names = {parameter: name for name, parameter in module.named_parameters()}
        groups = [group for each in module.trainer.optimizers for group in each.param_groups]
        return {
            "at_start": self.at_start,
            "new": [names[each] for each in _trainable(module) - self.offered],
            "now": _situation(module),
            "groups": [[names.get(each) for each in group["params"]] for group in groups],
        }

    def repeat(self, module: "OnPolicy", record: dict[str, Any] | None) -> list[str]:
        """Make a run's changes again, except where the user now sets something else.

        It returns the names of the settings whose change cannot be made again.
        """
        if record is None or record["at_start"] is None:
            return []
        first, last, now, lost = record["at_start"], record["now"], _situation(module), []
        for name, value in last["settings"].items():
            if now["settings"].get(name) == first["settings"].get(name) != value:
                try:
                    setattr(module, name, value)
                except SettingError:  # such as a class that was defined inside a function
                    lost.append(f"model.{name}")
            elif now["settings"].get(name) != value:
                first["settings"][name] = now["settings"].get(name)
        frozen, toggled = set(last["frozen"]), set(last["frozen"]) ^ set(first["frozen"])
        for name, parameter in module.named_parameters():
            if name in toggled:
                parameter.requires_grad_(name not in frozen)
        self.at_start, self.saved_groups = first, record["groups"]
        self.not_yet_offered = record.get("new", [])
        return lost

    def regroup(self, module: "OnPolicy", optimizer: Optimizer) -> None:
        """Give a new optimiser the saved one's groups, so that the saved state fits it."""
        saved, self.saved_groups = self.saved_groups, None
        named: dict[str | None, nn.Parameter] = dict(module.named_parameters())
        if saved and all(name in named for group in saved for name in group):
            settings = optimizer.param_groups[0]
            optimizer.param_groups = [
                settings | {"params": [named[name] for name in group]} for group in saved
            ]


def _situation(module: "OnPolicy") -> dict[str, Any]:
    return {
        "settings": describe_all(current_settings(module)),
        "frozen": [name for name, each in module.named_parameters() if not each.requires_grad],
    }


def _trainable(module: "OnPolicy") -> set[nn.Parameter]:
    return {parameter for parameter in module.optimized()[1] if parameter.requires_grad}


def _remove(optimizer: Optimizer, gone: set[nn.Parameter]) -> None:
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter not in gone]
    for parameter in gone:
        optimizer.state.pop(parameter, None)
