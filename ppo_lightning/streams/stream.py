import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import pad

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents import Agent
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead, is_unclipped
from ppo_lightning.component import Component
from ppo_lightning.errors import SettingError
from ppo_lightning.objectives import Objective, ValueLoss
from ppo_lightning.runtime.recorded import own_copy
from ppo_lightning.spaces import Spaces
from ppo_lightning.transforms import Transform
from ppo_lightning.transforms.base import named_transforms

#: The main reward's keys, which a stream has under its own name.
ENDINGS = ("done", "terminated", "cut")
KEYS = ("reward", *ENDINGS, "old_value", "next_value", "advantage", "value_target")
KEYS_OF_SCORING = ("value", "value_error")


class Stream(Objective):
    """One more reward. The policy loss sees ``advantage + weight * its advantage``, normalised.

    Its reward is the signal that has its name, or what a transform writes into
    ``batch[name, "reward"]``. As an objective, it fits its own value.

    Args:
        weight: Its advantage's share, against the main reward's 1. Negative for a cost.
        estimator: How its advantages are estimated. Its discount is set here.
        transforms: Changes to its reward, such as ScaleRewards.
        value_head: Reads its value from the critic's features.
        value_loss: Fits that value. With None it has none, and the estimator must need none.
        episodic: Its return ends with the episode. Otherwise it runs on into the next.
    """

    weight: Tensor
    #: Its key in ``streams``, which the algorithm gives it.
    name = ""

    def __init__(
        self,
        weight: float = 1.0,
        *,
        estimator: AdvantageEstimator = GAE(),
        transforms: Sequence[Transform] = (),
        value_head: ValueHead = NormalizedValue(),
        value_loss: Objective | None = ValueLoss(),
        episodic: bool = True,
    ) -> None:
        super().__init__()
        if not math.isfinite(weight):
            raise SettingError(f"weight={weight} is not a finite number")
        if value_loss is None and estimator.needs_values:
            raise SettingError(
                f"{type(estimator).__name__} needs the stream's value_loss; "
                "give it one, or use MonteCarlo(baseline=False)"
            )
        if value_loss is None and not episodic:
            raise SettingError("a return that never ends needs a value; keep value_loss")
        self.register_buffer("weight", torch.tensor(float(weight)))
        self.estimator = own_copy(Stream, estimator)
        self.transforms: Any = nn.ModuleList(transforms)
        self.value_head = None if value_loss is None else copy.deepcopy(value_head)
        self.value_loss = own_copy(Stream, value_loss)
        self.episodic = episodic

    def bind_to(self, name: str, agent: Agent) -> None:
        super().bind_to(name, agent)
        self.name, self.feature_count = name, agent.critic_feature_count
        if any(transform.has_loss for transform in self.transforms):
            raise SettingError(f"a transform of '{name}' has a loss; put it in model.transforms")

    def inner_components(self) -> Mapping[str, Component]:
        loss = {} if self.value_loss is None else {"value_loss": self.value_loss}
        return {**named_transforms(self.transforms), "estimator": self.estimator, **loss}

    def shaped_by(self, spaces: Spaces) -> Hashable:
        return self.feature_count

    def build(self, spaces: Spaces) -> None:
        if self.value_head is None:
            return
        if self.feature_count is None:
            raise SettingError(
                f"the stream '{self.name}' reads its value from the critic's features, and this "
                "agent has none; give the model a value_loss, or the agent a critic_feature_count"
            )
        self.value_head.build(self.feature_count)

    def before_update(self, batch: TensorDict) -> None:
        if self.value_head is not None:
            self.value_head.follow(self.view(batch), is_unclipped(self.value_loss))

    def view(self, batch: TensorDict) -> TensorDict:
        """The batch with this stream's keys in place of the main reward's."""
        return batch.exclude(self.name, *KEYS, *KEYS_OF_SCORING).update(batch[self.name])

    def run(self, function: Callable[[TensorDict], TensorDict], batch: TensorDict) -> TensorDict:
        """What a function makes of its ``view``. A return that runs on meets no padding."""
        view = self.view(batch)
        order = view.get("order", None)
        if order is None or bool((order.diff() > 0).all()):
            return function(view)
        rows = torch.arange(len(order), device=order.device)[:, None]
        return function(view[rows, order])[rows, order.argsort(1)]

    def keep(self, batch: TensorDict, view: TensorDict) -> None:
        """The inverse of ``view``: what is new in it goes under this stream's name too."""
        own = [key for key in view.keys() if key in KEYS or key not in batch.keys()]
        batch[self.name] = view.select(*own)

    def annotate(self, batch: TensorDict, features: tuple[Tensor, Tensor] | None) -> None:
        """Add its endings, and its values from the features of observations and next ones."""
        own = batch.select(*ENDINGS, strict=False)
        if self.value_head is not None and features is not None:
            own["old_value"], own["next_value"] = map(self.value_head, features)
        if not self.episodic:
            _join_episodes(own, batch.get("valid", None))
        batch[self.name] = batch[self.name].update(own) if self.name in batch.keys() else own

    def weighted_advantage(self, batch: TensorDict) -> Tensor:
        """What it adds to the batch's ``advantage``."""
        return self.weight * batch[self.name, "advantage"]

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        assert self.value_head is not None and self.value_loss is not None
        features, target = batch["critic_features"], batch[self.name, "value_target"]
        batch[self.name, "value"] = self.value_head(features)
        batch[self.name, "value_error"] = self.value_head.error(features, target)
        return self.value_loss(self.view(batch))

    def metrics(self) -> dict[str, float]:
        """Logged under its name."""
        return {"weight": float(self.weight)}

    def _live_arguments(self) -> dict[str, object]:
        inner = {name: getattr(self, name) for name in ("estimator", "value_head", "value_loss")}
        held = {name: each for name, each in inner.items() if each is not None}
        return held | {"transforms": list(self.transforms)}


def all_streams(transforms: Iterable[Transform], given: Mapping[str, Stream]) -> dict[str, Stream]:
    """The transforms' ``own_streams``, and the algorithm's, which take their place by name."""
    found: dict[str, Stream] = {}
    for transform in transforms:
        for name, stream in getattr(transform, "own_streams", {}).items():
            if name in found:
                raise SettingError(f"two transforms write the stream '{name}'; keep one")
            found[name] = stream
    return found | dict(given.items())


def _join_episodes(own: TensorDict, valid: Tensor | None) -> None:
    """An episode's last step leads to the next one's first, past any padding between them."""
    never = torch.zeros_like(own["done"])
    own["done"], own["terminated"] = never, never.clone()
    if valid is None:
        own["next_value"] = torch.cat([own["old_value"][:, 1:], own["next_value"][:, -1:]], 1)
        return
    # The order of each row's steps that has all padding last, and the way back from it.
    order = own["order"] = (~valid).long().argsort(dim=1, stable=True)
    back = order.argsort(1)
    has_next = pad(valid.gather(1, order)[:, 1:], (0, 1)).gather(1, back)
    following = own["old_value"].gather(1, order).roll(-1, 1).gather(1, back)
    own["next_value"] = torch.where(has_next, following, own["next_value"])
    own["done"] = own["cut"] = valid & ~has_next & (back < valid.shape[1] - 1)
