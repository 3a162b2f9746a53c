from collections.abc import Iterable, Sequence
from contextlib import suppress
from os import PathLike

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import pack, unpack
from ppo_lightning.errors import require_positive, require_range
from ppo_lightning.imitation.base import Imitation
from ppo_lightning.imitation.demonstrations import read_demonstrations
from ppo_lightning.imitation.replaying import replay
from ppo_lightning.imitation.teams import members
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
    whole episodes in order.

    Args:
        source: An ``.npz`` file, a Minari dataset's id or folder, or a list of them.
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
        self.in_order = bool(self.agent.initial_state(1).numel())
        self.steps = read_demonstrations(self.sources, self.spaces, self.in_order)
        return self.steps.values(True, True)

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
        return batch.set(self.key, self.draw(*batch.batch_size))

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        log_prob = self.agent.score_policy(minibatch[self.key].copy())["log_prob"]
        return {"loss": -self.weight * log_prob, "log_prob": log_prob}

    @torch.no_grad()
    def draw(self, rows: int, length: int) -> TensorDict:
        """Recorded steps, as if the agent had taken them in a rollout."""
        shape = [rows, length]
        index = (
            self._onward(rows, length) if self.in_order else torch.randint(len(self.steps), shape)
        )
        steps = self.steps[index].to(self.weight.device)
        drawn = replay(self.agent, steps, self.local_state).update(steps)
        sent, sample = unpack(steps.reshape(-1)["action"], "action"), {}
        for place, member in members(self.agent, self.spaces):
            sample |= place.named(member.as_sample(place.own(sent)))
        drawn["action"] = pack(
            {k: v.unflatten(0, shape) for k, v in sample.items()}, "action", shape
        )
        drawn["old_log_prob"] = self.weight.new_zeros(shape)
        drawn["done"] = torch.zeros_like(drawn["is_init"])  # teams tell the steps' shape by it
        return drawn

    def _onward(self, rows: int, length: int) -> Tensor:
        """Each row goes on through its episode, and then to the start of one picked at random."""
        is_init = self.steps["is_init"]
        starts = is_init.nonzero()[:, 0]
        now, index = self.local_state.get("position", torch.full([rows], -1)).cpu(), []
        for start in starts[torch.randint(len(starts), [length, rows])]:
            following = (now + 1) % len(is_init)
            now = torch.where(is_init[following], start, following)
            index.append(now)
        self.local_state["position"] = now
        return torch.stack(index, 1)

    def pretrain(self) -> None:
        length = self.agent.sequence_length or 1
        with torch.no_grad():
            self.agent.after_update(self.draw(max(1, STEPS_FOR_STATISTICS // 128), 128))
        self.local_state.clear()
        learner = Learner(
            {"cloning": Likelihood()},
            trains="actor",
            learning_rate=self.pretrain_rate,
            minibatch_size=max(MINIBATCH_SIZE, length),
            max_grad_norm=None,
        )
        learner.bind_to("pretraining", self.agent)
        learner.engine = Engine(torch.Generator())  # so as to leave the global draws to draw()
        for _ in range(self.pretrain_steps):
            loss = learner.fit(self.draw(max(1, MINIBATCH_SIZE // length), length))["cloning/loss"]
        self.agent.zero_grad()
        self.local_state.clear()
        # Cloning has shrunk a Gaussian's noise to the recordings', which may be none at all.
        with suppress(NotImplementedError):
            self.agent.reset_exploration()
        rank_zero_info(
            f"Cloned {len(self.steps):,} recorded steps in {self.pretrain_steps:,} updates, to a "
            f"mean log-probability of {-loss:.3g}."
        )
