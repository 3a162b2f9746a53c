from collections.abc import Iterable

from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.imitation.base import Imitation
from ppo_lightning.imitation.teacher import load_teacher


class Distillation(Imitation):
    """Kickstarting (Schmitt et al., arXiv 1803.03835): ``loss = weight * KL(teacher, student)``.

    The teacher is asked about the states that the student reaches. It may read entries that the
    student's ``critic_only`` keeps from its actor. Between ``ActorCritic`` agents with like heads
    and no ``action_order`` the KL is exact; otherwise its gradient is estimated from an action
    that the teacher draws.
    A language model lowers KL(student, teacher) instead, as estimated from its own tokens.

    Args:
        teacher: A run folder or a checkpoint. For a language model, also a model's name or folder.
        weight: Beside the policy loss. A schedule on ``distillation/weight`` fades it out.
    """

    source_name = "the teacher"

    def __init__(self, teacher: str, weight: float = 1.0) -> None:
        super().__init__(weight)
        self.source = str(teacher)

    def read_source(self) -> Iterable[Tensor]:
        # It is no module, so checkpoints leave it out.
        own = self.agent.load_teacher(self.source)
        self.teacher = own or load_teacher(self.source, self.agent, self.spaces)
        return self.teacher.contents()

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        return batch.set(self.key, self.teacher.targets(batch, self.local_state))

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        terms = self.teacher.terms(minibatch, minibatch[self.key])
        return terms | {"loss": self.weight * terms["loss"]}
