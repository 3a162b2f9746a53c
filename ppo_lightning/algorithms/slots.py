"""The places in an algorithm that hold its components, and what each will take."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensordict.nn import TensorDictModuleBase
from torch import nn
from torchrl.envs import Transform as EnvTransform

from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.errors import SettingError
from ppo_lightning.objectives import Objective
from ppo_lightning.schedules import Schedule, as_schedule
from ppo_lightning.storage.descriptions import rebuild
from ppo_lightning.streams import Stream
from ppo_lightning.transforms import Transform

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

#: Prefixes of the library's own metrics.
RESERVED_NAMES = {
    "policy_loss",
    "value_loss",
    "entropy",
    "policy",
    "value",
    "update",
    "episode",
    "time",
}
MODULE_SLOTS = {
    "transforms",
    "estimator",
    "policy_loss",
    "value_loss",
    "entropy",
    "extra_objectives",
    "streams",
}


class Kind(NamedTuple):
    base: type
    #: What to use in place of TorchRL's class for the same job.
    counterpart: str


AGENT = Kind(Agent, "wrap it, as in agent=TorchRLAgent(actor, critic)")
ESTIMATOR = Kind(AdvantageEstimator, "use ppo_lightning.GAE(gamma, gae_lambda)")
OBJECTIVE = Kind(
    Objective,
    "use ppo_lightning's ClipLoss or AdaptiveKLLoss, ValueLoss and EntropyBonus, and give its "
    "networks to TorchRLAgent",
)
TRANSFORM = Kind(
    Transform,
    "put it in a TransformedEnv, for GymRollouts with backend='torchrl', or use ScaleRewards",
)
STREAM = Kind(Stream, "use ppo_lightning.Stream")
SCHEDULE = Kind(Schedule, "")


def fitted(slot: str, value: Any) -> Any:
    """``value`` as the slot holds it. An attribute that is no slot takes anything."""
    match slot:
        case "agent":
            return _checked(slot, value, AGENT)
        case "estimator":
            return _checked(slot, value, ESTIMATOR)
        case "policy_loss" | "value_loss" | "entropy":
            return None if value is None else _checked(slot, value, OBJECTIVE)
        case "transforms":
            return nn.ModuleList(_checked(slot, each, TRANSFORM) for each in _listed(value))
        case "extra_objectives":
            return nn.ModuleDict(_by_prefix(slot, value, OBJECTIVE))
        case "streams":
            return nn.ModuleDict(_by_prefix(slot, value, STREAM))
        case "schedules":
            return _named(slot, value, SCHEDULE)
        case "optimizer":
            return rebuild(value)
    return value


class Objectives(MutableMapping[str, Objective]):
    """A module's objectives by name: a view of its slots, and then of ``extra_objectives``."""

    def __init__(self, module: "OnPolicy") -> None:
        self.module = module

    def __getitem__(self, name: str) -> Objective:
        return self.copy()[name]

    def __setitem__(self, name: str, objective: Objective) -> None:
        if name in self.module.objective_slots:
            setattr(self.module, name, objective)
        else:
            self.module.extra_objectives.update(fitted("extra_objectives", {name: objective}))

    def __delitem__(self, name: str) -> None:
        if name in self.module.objective_slots:
            setattr(self.module, name, None)
        else:
            del self.module.extra_objectives[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def copy(self) -> dict[str, Objective]:
        slots = {name: getattr(self.module, name) for name in self.module.objective_slots}
        filled = {name: component for name, component in slots.items() if component is not None}
        return filled | dict(self.module.extra_objectives.items())


def _checked(slot: str, value: Any, kind: Kind) -> Any:
    given = as_schedule(rebuild(value)) if kind is SCHEDULE else rebuild(value)
    if isinstance(given, type):
        raise SettingError(f"{slot} was given the class {given.__name__}; give {given.__name__}()")
    for other, place in ((TRANSFORM, "transforms"), (STREAM, "streams")):
        if isinstance(given, other.base) and kind is not other:
            raise SettingError(f"{slot} was given a {type(given).__name__}, which goes in {place}")
    if isinstance(given, kind.base):
        return given
    name, wanted = type(given).__name__, f"ppo_lightning.{kind.base.__name__}"
    if isinstance(given, TensorDictModuleBase | EnvTransform):
        raise SettingError(
            f"{slot} takes a {wanted}, and TorchRL's {name} works on another batch; "
            f"{kind.counterpart}"
        )
    raise SettingError(f"{slot} takes a {wanted}, and was given a {name}; subclass that")


def _listed(transforms: Any) -> list[Any]:
    if isinstance(transforms, nn.Module) and not isinstance(transforms, nn.ModuleList):
        return [transforms]
    return list(transforms or ())


def _named(slot: str, values: Any, kind: Kind) -> dict[str, Any]:
    if not isinstance(values, Mapping | nn.ModuleDict | None):
        raise SettingError(f"{slot} takes a dict by name, and was given a {type(values).__name__}")
    return {name: _checked(slot, given, kind) for name, given in (values or {}).items()}


def _by_prefix(slot: str, values: Any, kind: Kind) -> dict[str, Any]:
    named = _named(slot, values, kind)
    for name in named:
        if name in RESERVED_NAMES or "." in name or hasattr(nn.ModuleDict(), name):
            raise SettingError(f"{slot} cannot use the name '{name}'; choose another")
    return named
