from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import pack, team_steps, unpack
from ppo_lightning.imitation.base import Imitation
from ppo_lightning.imitation.teacher import Teacher, of_team


class Distillation(Imitation):
    """Kickstarting (Schmitt et al., arXiv 1803.03835): ``loss = weight * KL(teacher, student)``.

    The teacher is asked about the states that the student reaches. It may read entries that the
    student's ``critic_only`` keeps from its actor. Both are ``ActorCritic`` agents with like heads.

    Args:
        teacher: A run folder or a checkpoint.
        weight: Beside the policy loss. A schedule on ``distillation/weight`` fades it out.
    """

    agent: Any
    source_name = "the teacher"

    def __init__(self, teacher: str, weight: float = 1.0) -> None:
        super().__init__(weight)
        self.source = str(teacher)

    def read_source(self) -> Iterable[Tensor]:
        # It is no module, so checkpoints leave it out.
        self.teacher = Teacher(self.source, self.agent, self.spaces)
        return self.teacher.agent.state_dict().values()

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        taught = self.teacher.distributions(batch, self.local_state)
        return batch.set(self.key, pack(taught, "distribution", batch.shape))

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        places = self.teacher.places
        students = self.agent.members if len(places) > 1 else [self.agent]
        taught = unpack(minibatch[self.key], "distribution")
        kl, *others = (
            student.heads.kl(
                taught[f"{place.prefix}distribution"], of_team(minibatch, place)["distribution"]
            )
            for place, student in zip(places, students, strict=True)
        )
        for own, theirs in zip(team_steps(minibatch)[1:], others, strict=True):
            kl = torch.where(own, theirs, kl)
        return {"loss": self.weight * kl, "kl": kl}
