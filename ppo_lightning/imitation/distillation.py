from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import pack, unpack
from ppo_lightning.errors import SettingError
from ppo_lightning.imitation.base import Imitation
from ppo_lightning.imitation.replaying import replay
from ppo_lightning.spaces import MASK, Entry
from ppo_lightning.workflows.policy import Policy, load_policy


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
        self.teacher = load_policy(self.source)  # no module, so checkpoints leave it out
        self.teacher.agent.requires_grad_(False).to(self.weight.device)
        self._require_fitting(self.teacher)
        return self.teacher.agent.state_dict().values()

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        observed, steps = (
            unpack(batch["observation"], "observation"),
            batch.select("is_init", MASK, strict=False),
        )
        entries = {entry.name: self._as_taught(entry, observed) for entry in self.teacher.inputs}
        steps["observation"] = pack(entries, "observation", batch.batch_size)
        taught = replay(self.teacher.agent, steps, self.local_state)
        return batch.set(self.key, taught["old_distribution"])

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        kl = self.agent.heads.kl(minibatch[self.key], minibatch["distribution"])
        return {"loss": self.weight * kl, "kl": kl}

    def _as_taught(self, theirs: Entry, observed: dict[str, Tensor]) -> Tensor:
        """Each run has taken an origin of its own from large numbers."""
        (ours,) = (entry for entry in self.spaces.observation if entry.name == theirs.name)
        values, origins = (
            observed[ours.name],
            [0 if e.origin is None else e.origin for e in (ours, theirs)],
        )
        if ours.origin is None and theirs.origin is None:
            return values
        return values + values.new_tensor(origins[0] - origins[1])

    def _require_fitting(self, teacher: Policy) -> None:
        ours = [str(entry) for entry in self.spaces.observation]
        for entry in teacher.inputs:
            if str(entry) not in ours:
                raise SettingError(
                    f"the teacher {self.source} reads ({entry}), and this environment gives "
                    f"({'; '.join(ours)}); to keep an entry from the student, use critic_only"
                )
        if teacher.spaces.mask_source and not self.spaces.mask_source:
            raise SettingError(
                f"the teacher {self.source} needs action masks, and gets none here; "
                "use an environment that gives them"
            )
        theirs, own = _heads(teacher.agent), _heads(self.agent)
        if not own or theirs != own:
            raise SettingError(
                f"distilling needs two ActorCritic agents that act alike.\n  the teacher: {theirs}"
                f"\n  the student: {own}\nGive the student the teacher's continuous_head, or clone"
                " its episodes with Cloning"
            )


def _heads(agent: Any) -> list[str]:
    described = []
    for head in getattr(getattr(agent, "heads", None), "heads", []):
        span = [getattr(head, name, torch.zeros(0)).tolist() for name in ("center", "scale")]
        scaling = f" around {span[0]} by {span[1]}" if span[0] else ""
        described.append(f"{type(head).__name__} for ({head.entry}){scaling}")
    return described
