"""What cloning and distillation share: a source on disk, and running an agent over given steps."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.agents.base import NUMBERS_PER_PIECE, in_pieces
from ppo_lightning.batch import unpack
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.transforms import Transform


class Imitation(Transform):
    """Its source is read as ``fit`` begins, so a checkpoint opens without it."""

    agent: Agent
    weight: Tensor
    #: Of the source that the weights have learned from, and of the one that was last read.
    checksum: Tensor
    source_checksum: int | None = None
    #: What a message calls the source.
    source_name: str

    def __init__(self, weight: float) -> None:
        super().__init__()
        require_range("weight", weight, 0)
        self.register_buffer("weight", torch.tensor(float(weight)))
        self.register_buffer("checksum", torch.tensor([-1]))

    def build(self, spaces: Spaces) -> None:
        if spaces.teams:
            raise SettingError(
                f"{type(self).__name__} does not work on games with many agents; "
                "leave it out of transforms"
            )
        self.spaces = spaces

    @abstractmethod
    def read_source(self) -> Iterable[Tensor]:
        """Read it anew, keep it, and give its contents."""

    def source_digests(self) -> dict[str, str]:
        if self.source_checksum is None:
            self._read()
        return {self.source_name: f"{self.source_checksum:08x}"}

    def before_training(self, env_steps: int) -> None:
        self.checksum.fill_(self._read())

    def _read(self) -> int:
        checksum = 0
        for tensor in self.read_source():
            checksum = zlib.crc32(tensor.cpu().contiguous().numpy().data, checksum)
        self.source_checksum = checksum
        return checksum

    @torch.no_grad()
    def replay(self, agent: Agent, steps: TensorDict) -> TensorDict:
        """What the agent records on ``[B, T]`` steps. Its memory goes on from the call before."""

        def act(step: TensorDict, state: Tensor) -> tuple[TensorDict, Tensor]:
            observation = unpack(step["observation"], "observation")
            _, record, state = agent.act(observation, step.get(MASK, None), state, None)
            return TensorDict(record, step.batch_size), state

        fresh = agent.initial_state(len(steps))
        if not fresh.numel():
            piece = max(1, NUMBERS_PER_PIECE // sum(e.size for e in self.spaces.observation))
            flat = in_pieces(
                lambda part: act(part, agent.initial_state(len(part)))[0], steps.reshape(-1), piece
            )
            return flat.reshape(steps.batch_size)
        state, records = self.local_state.get("memory", fresh), []
        for step in steps.unbind(1):
            record, state = act(step, torch.where(step["is_init"][:, None], fresh, state))
            records.append(record)
        self.local_state["memory"] = state
        return torch.stack(records, 1)
