"""What ``Cloning`` draws from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.batch import pack, unpack
from ppo_lightning.imitation.demonstrations import read_demonstrations
from ppo_lightning.imitation.replaying import replay
from ppo_lightning.imitation.teams import members
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.ragged import Ragged


class Recordings(ABC):
    """Demonstrations, read for one agent. ``local_state`` keeps the place between draws."""

    @abstractmethod
    def __len__(self) -> int:
        """How many steps there are."""

    @abstractmethod
    def contents(self) -> Iterable[Tensor]:
        """For a checksum."""

    @abstractmethod
    def draw(self, rows: int, length: int, local_state: dict[str, Tensor]) -> TensorDict:
        """Some, to lie in a batch of this shape."""

    @abstractmethod
    def log_prob(self, drawn: TensorDict) -> Tensor:
        """For a minibatch of a draw, terms whose mean estimates that of a recorded step's."""

    def as_rollout(self, steps: int, length: int, local_state: dict[str, Tensor]) -> TensorDict:
        """About so many steps, as a batch that the agent can score."""
        return self.draw(max(1, steps // length), length, local_state)


class RecordedSteps(Recordings):
    """An environment's episodes. An agent with memory reads each in order."""

    def __init__(self, sources: Sequence[str], agent: Agent, spaces: Spaces) -> None:
        self.agent, self.spaces = agent, spaces
        self.in_order = bool(agent.initial_state(1).numel())
        self.steps = read_demonstrations(sources, spaces, self.in_order, agent.mask_axes())

    def __len__(self) -> int:
        return len(self.steps)

    def contents(self) -> Iterable[Tensor]:
        for values in self.steps.values(True, True):
            if isinstance(values, Ragged):
                yield from (each for part in values.to_plain()["parts"] for each in part)
            else:
                yield values

    @torch.no_grad()
    def draw(self, rows: int, length: int, local_state: dict[str, Tensor]) -> TensorDict:
        """As if the agent had taken them in a rollout."""
        shape, device = [rows, length], self.agent.initial_state(1).device
        if self.in_order:
            index = self._onward(rows, length, local_state)
        else:
            index = torch.randint(len(self.steps), shape)
        steps = self.steps[index].to(device)
        drawn = replay(self.agent, steps, local_state).update(steps)
        sent = unpack(steps.reshape(-1)["action"], "action")
        sample: dict[str, Tensor] = {}
        for place, member in members(self.agent, self.spaces):
            sample |= place.named(member.as_sample(place.own(sent)))
        drawn["action"] = pack(
            {k: v.unflatten(0, shape) for k, v in sample.items()}, "action", shape
        )
        drawn["old_log_prob"] = torch.zeros(shape, device=device)
        drawn["done"] = torch.zeros_like(drawn["is_init"])  # teams tell the steps' shape by it
        return drawn

    def log_prob(self, drawn: TensorDict) -> Tensor:
        return self.agent.score_policy(drawn.copy())["log_prob"]

    def _onward(self, rows: int, length: int, local_state: dict[str, Tensor]) -> Tensor:
        """Each row goes on through its episode, and then to the start of one picked at random."""
        is_init = self.steps["is_init"]
        starts = is_init.nonzero()[:, 0]
        now, index = local_state.get("position", torch.full([rows], -1)).cpu(), []
        for start in starts[torch.randint(len(starts), [length, rows])]:
            following = (now + 1) % len(is_init)
            now = torch.where(is_init[following], start, following)
            index.append(now)
        local_state["position"] = now
        return torch.stack(index, 1)
