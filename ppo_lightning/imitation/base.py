"""What cloning and distillation share: a source on disk, and running an agent over given steps."""

import zlib
from abc import abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.spaces import Spaces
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
    needs_reference = False

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.register_coefficient("weight", weight)
        self.register_buffer("checksum", torch.tensor([-1]))

    def build(self, spaces: Spaces) -> None:
        self.spaces = spaces

    @property
    def key(self) -> str:
        """Its own place in the batch, since a run may have several of one class."""
        return f"{self.metric_prefix}_targets"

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
