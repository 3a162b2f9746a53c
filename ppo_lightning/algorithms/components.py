"""An algorithm's components by name, and calling each one's hooks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDict
from torch import nn

from ppo_lightning.advantages import AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.algorithms.slots import MODULE_SLOTS
from ppo_lightning.component import Component
from ppo_lightning.errors import SettingError
from ppo_lightning.objectives import Objective
from ppo_lightning.runtime import processes
from ppo_lightning.spaces import Spaces
from ppo_lightning.streams import Stream
from ppo_lightning.streams.stream import all_streams
from ppo_lightning.transforms import Transform
from ppo_lightning.transforms.base import named_transforms
from ppo_lightning.updates import Learner

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

#: Those that are written after the streams have taken their places.
BATCH_KEYS = {"advantage", "value_target", "value_error", "log_prob", "log_ratio", "kl"}
BATCH_KEYS |= {"features", "critic_features", "distribution", "valid", "reused"}
Named = tuple[str, Component]


class Components:
    """What an algorithm holds at one moment. Iterating gives each with its name, inner ones last.

    Args:
        others: The algorithm's further layers by attribute, among which may be learners.
    """

    def __init__(
        self,
        agent: Agent,
        transforms: Iterable[Transform],
        estimator: AdvantageEstimator,
        objectives: Mapping[str, Objective],
        streams: Mapping[str, Stream],
        others: Mapping[str, nn.Module],
    ) -> None:
        self.agent, self.estimator, self.objectives = agent, estimator, objectives
        self.transforms = named_transforms(transforms)
        self.streams = all_streams(self.transforms.values(), streams)
        self._outer: list[Named] = [
            *objectives.items(),
            *self.transforms.items(),
            *self.streams.items(),
            ("estimator", estimator),
            *(learner for name, each in others.items() for learner in _learners_in(each, name)),
        ]
        self._require_usable_names()
        self._all = list(self._walk())

    def __iter__(self) -> Iterator[Named]:
        return iter(self._all)

    def _walk(self) -> Iterator[Named]:
        """It looks inside each only after giving it out, so it finds what ``build`` makes."""
        found = list(self._outer)
        for name, component in found:  # which grows as it goes
            component.bind_to(name, self.agent)
            yield name, component
            inner = component.inner_components()
            found += [(f"{name}/{key}", each) for key, each in inner.items()]
            if not inner:
                for key, layer in component.named_children():
                    found += _learners_in(layer, f"{name}/{key}")

    @property
    def learners(self) -> dict[str, Learner]:
        return {name: each for name, each in self if isinstance(each, Learner)}

    @property
    def stream_losses(self) -> dict[str, Stream]:
        streams = self.streams.items()
        return {f"{name}/value_loss": each for name, each in streams if each.value_loss is not None}

    @property
    def transform_losses(self) -> dict[str, Transform]:
        return {name: each for name, each in self.transforms.items() if each.has_loss}

    @property
    def needs_next_observations(self) -> bool:
        return any(component.needs_next_observations for _, component in self)

    @property
    def needs_log_ratio(self) -> bool:
        return any(isinstance(e, AdvantageEstimator) and e.needs_log_ratio for _, e in self)

    def without_learners(self, parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        """Those that no learner among the components holds as its own."""
        apart = {each for learner in self.learners.values() for each in learner.parameters()}
        return [each for each in parameters if each not in apart]

    def with_local_state(self) -> list[tuple[str, Agent | Component]]:
        return [("agent", self.agent), *self]

    # The hooks, in the order that they run.

    def build(self, spaces: Spaces, device: torch.device) -> None:
        """Those that are new, or that were built for something else."""
        if any(_is_unbuilt(component, spaces) for _, component in self):
            self._all = []
            for name, component in self._walk():
                self._all.append((name, component))
                if _is_unbuilt(component, spaces):
                    component.build(spaces)
                    component.built_for = component.shaped_by(spaces)
                    _place(component, device)

    def source_digests(self) -> dict[str, str]:
        digests = dict(self.agent.source_digests())
        for name, component in self:
            for source, digest in component.source_digests().items():
                digests[f"{source} of {name}" if source in digests else source] = digest
        return digests

    def before_training(self, env_steps: int, begun: list[Component]) -> None:
        """For each that is not yet among those that this fit has ``begun``."""
        for _, component in self:
            if component not in begun:
                begun.append(component)
                component.before_training(env_steps)

    def before_update(self, batch: TensorDict) -> None:
        for name, component in self:
            if component.overrides_hook("before_update"):
                owner, is_inner, _ = name.partition("/")
                in_stream = is_inner and owner in self.streams
                component.before_update(self.streams[owner].view(batch) if in_stream else batch)

    def metrics(self) -> dict[str, float]:
        return {
            f"{name}/{key}": float(value)
            for name, component in self
            for key, value in component.metrics().items()
        }

    def adapt(self, metrics: Mapping[str, float]) -> None:
        for _, component in self:
            component.adapt(metrics)

    def _require_usable_names(self) -> None:
        for name, stream in self.streams.items():
            if name in self.objectives or hasattr(self.transforms.get(name), "weight"):
                raise SettingError(
                    f"a stream cannot be named '{name}', which prefixes other metrics; rename it"
                )
            if name in BATCH_KEYS:
                raise SettingError(
                    f"a stream cannot be named '{name}', which is a key of the batch; rename it"
                )
            if sum(other is stream for other in self.streams.values()) > 1:
                raise SettingError(f"the stream '{name}' has a second name; make one for each")
        for name in self.transform_losses.keys() & self.objectives.keys():
            raise SettingError(
                f"an objective and a transform are both named '{name}'; rename the objective"
            )


class LatestComponents:
    """Finds and builds them anew only after a change, since each rollout asks several times."""

    def __init__(self) -> None:
        self.made_of: list[object] = []
        self.spaces: Spaces | None = None

    def of(self, module: "OnPolicy") -> Components:
        agent, objectives = module.agent, module.objectives.copy()
        held = {name: each for name, each in module.named_children() if name != "agent"}
        layers = [layer for name, each in held.items() for layer in each.named_modules(prefix=name)]
        made_of = [layers, objectives, agent, agent.critic_feature_count]
        if made_of != self.made_of or module.spaces is not self.spaces:
            others = {name: each for name, each in held.items() if name not in MODULE_SLOTS}
            self.components = Components(
                agent, module.transforms, module.estimator, objectives, module.streams, others
            )
            if module.spaces is not None:
                self.components.build(module.spaces, module.device)
            self.made_of, self.spaces = made_of, module.spaces
        return self.components


def _learners_in(layer: nn.Module, name: str) -> list[Named]:
    named = layer.named_modules(prefix=name)
    return [(path.replace(".", "/"), each) for path, each in named if isinstance(each, Learner)]


def _is_unbuilt(component: Component, spaces: Spaces) -> bool:
    return component.overrides_hook("build") and component.built_for != component.shaped_by(spaces)


def _place(component: Component, device: torch.device) -> None:
    """One that is built in mid-run has missed Lightning's move, and DDP's first broadcast."""
    component.to(device)
    if processes.count() > 1:
        weights = {name: value.cpu() for name, value in component.state_dict().items()}
        component.load_state_dict(processes.gather(weights)[0])
