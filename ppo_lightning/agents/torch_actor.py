import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.spaces import Arrays
from ppo_lightning.spaces.ragged import from_numpy


class TorchActor:
    """Steps any agent's ``act`` through one rollout, on the agent's device."""

    def __init__(self, agent: Acting, state: Tensor, generator: torch.Generator | None) -> None:
        self.agent = agent
        self.state = state
        self.initial_state = agent.initial_state(len(state))
        self.generator = generator
        self.records: list[dict[str, Tensor | TensorDict]] = []

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        if self.state.numel() and is_init.any():
            self.state = torch.where(self._tensor(is_init)[:, None], self.initial_state, self.state)
        inputs = {name: self._tensor(value) for name, value in observation.items()}
        allowed = None if mask is None else self._tensor(mask)
        action, record, self.state = self.agent.act(inputs, allowed, self.state, self.generator)
        self.records.append(record)
        return {name: value.cpu().numpy().copy() for name, value in action.items()}

    def finish(self) -> tuple[TensorDict, Tensor]:
        stacked = {
            key: torch.stack([step[key] for step in self.records], 1) for key in self.records[0]
        }
        return TensorDict(stacked, [len(self.state), len(self.records)]), self.state

    def _tensor(self, array: np.ndarray) -> Tensor:
        # A copy: the environments write the next step into the same arrays.
        return from_numpy(array).to(self.state.device, copy=True)
