import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os import PathLike

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.errors import require_positive, require_range
from ppo_lightning.imitation.base import Imitation
from ppo_lightning.imitation.recordings import RecordedSteps
from ppo_lightning.objectives import Objective
from ppo_lightning.updates import Learner
from ppo_lightning.updates.engines import Engine

#: Steps in each minibatch of pretraining, and in the one that first moves the normalisers.
MINIBATCH_SIZE, STEPS_FOR_STATISTICS = 256, 8192


class Likelihood(Objective):
    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        return {"loss": -batch["log_prob"]}


class Cloning(Imitation):
    """Behaviour cloning: ``loss = -weight * log_prob(recorded action)``, before PPO or beside it.

    Each rollout is given as many recorded steps as it has of its own. An agent with memory reads
    whole episodes in order. A language model is given a recorded response for each of its own.

    Args:
        source: An ``.npz`` file, a Minari dataset's id or folder, or a list of them. For a
            language model, ``.jsonl`` or ``.csv`` files with ``prompt`` and ``response``.
        weight: Beside the policy loss. A schedule on ``cloning/weight`` fades it out.
        pretrain_steps: Adam's steps on the recordings alone, before a new run's first rollout.
        pretrain_rate: Their learning rate.
    """

    source_name = "the demonstrations"

    def __init__(
        self,
        source: str | list[str],
        weight: float = 0.1,
        pretrain_steps: int = 0,
        pretrain_rate: float = 1e-3,
    ) -> None:
        super().__init__(weight)
        require_range("pretrain_steps", pretrain_steps, 0)
        require_positive("pretrain_rate", pretrain_rate)
        sources: Sequence[object] = [source] if isinstance(source, str | PathLike) else source
        self.sources = [str(each) for each in sources]
        self.pretrain_steps = pretrain_steps
        self.pretrain_rate = pretrain_rate

    def read_source(self) -> Iterable[Tensor]:
        own = self.agent.read_recordings(self.sources)
        self.recordings = own or RecordedSteps(self.sources, self.agent, self.spaces)
        return self.recordings.contents()

    def before_training(self, env_steps: int) -> None:
        known = int(self.checksum)
        super().before_training(env_steps)
        if not self.pretrain_steps or env_steps:
            return
        if known == int(self.checksum):
            rank_zero_info("These weights have learned from the recordings, so are not pretrained.")
        else:
            self.pretrain()

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        rows, length = batch.batch_size
        return batch.set(self.key, self.recordings.draw(rows, length, self.local_state))

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        log_prob = self.recordings.log_prob(minibatch[self.key])
        return {"loss": -self.weight * log_prob, "log_prob": log_prob}

    def pretrain(self) -> None:
        draw, length = self.recordings.as_rollout, self.agent.sequence_length or 1
        with torch.no_grad():
            self.agent.after_update(draw(STEPS_FOR_STATISTICS, 128, self.local_state))
        self.local_state.clear()
        learner = Learner(
            {"cloning": Likelihood()},
            trains="actor",
            learning_rate=self.pretrain_rate,
            minibatch_size=sys.maxsize,  # each draw is one minibatch
            max_grad_norm=None,
        )
        learner.bind_to("pretraining", self.agent)
        learner.engine = Engine(torch.Generator())  # so as to leave the global draws to draw()
        for _ in range(self.pretrain_steps):
            loss = learner.fit(draw(MINIBATCH_SIZE, length, self.local_state))["cloning/loss"]
        self.agent.zero_grad()
        self.local_state.clear()
        # Cloning has shrunk a Gaussian's noise to the recordings', which may be none at all.
        with suppress(NotImplementedError):
            self.agent.reset_exploration()
        rank_zero_info(
            f"Cloned {len(self.recordings):,} recorded steps in {self.pretrain_steps:,} updates, "
            f"to a mean log-probability of {-loss:.3g}."
        )
