"""What a teacher gives its student, and the loss that follows from it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.batch import pack, team_steps, unpack
from ppo_lightning.imitation.saved_policy import SavedPolicy
from ppo_lightning.rollouts.recording import SENT
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.teams import Place


class Teacher(ABC):
    @abstractmethod
    def contents(self) -> Iterable[Tensor]:
        """For a checksum."""

    @abstractmethod
    def targets(self, batch: TensorDict, local_state: dict[str, Tensor]) -> Tensor | TensorDict:
        """What it says about each step of a rollout."""

    @abstractmethod
    def terms(self, minibatch: TensorDict, targets: Any) -> dict[str, Tensor]:
        """``loss`` and any metrics, from the scored minibatch and its part of the targets."""


def load_teacher(source: str, student: Agent, spaces: Spaces) -> Teacher:
    policy = SavedPolicy(source, student, spaces)
    alike = all(_have_like_heads(pair.teacher, pair.student) for pair in policy.pairs)
    return ExactTeacher(policy) if alike else SampledTeacher(policy)


class ExactTeacher(Teacher):
    """It gives its whole distribution: ``loss = KL(teacher, student)``."""

    def __init__(self, policy: SavedPolicy) -> None:
        self.policy = policy

    def contents(self) -> Iterable[Tensor]:
        return self.policy.agent.state_dict().values()

    def targets(self, batch: TensorDict, local_state: dict[str, Tensor]) -> Tensor | TensorDict:
        """For each of the student's teams. In other teams' rows it has the student's own."""
        found = {
            f"{place.prefix}distribution": _distribution(_of_team(batch, place)).clone()
            for place, _ in self.policy.students
        }
        for pair, rows, record in self.policy.ask(batch, local_state):
            found[f"{pair.ours.prefix}distribution"][rows] = _distribution(record)
        return pack(found, "distribution", batch.shape)

    def terms(self, minibatch: TensorDict, targets: Any) -> dict[str, Tensor]:
        taught = unpack(targets, "distribution")
        kl, *others = (
            student.heads.kl(
                taught[f"{place.prefix}distribution"], _of_team(minibatch, place)["distribution"]
            )
            for place, student in self.policy.students
        )
        for own, theirs in zip(team_steps(minibatch)[1:], others, strict=True):
            kl = torch.where(own, theirs, kl)
        return {"loss": kl, "kl": kl}


class SampledTeacher(Teacher):
    """It draws an action: ``loss = -log_prob(that action)``.

    In expectation that is KL(teacher, student) plus the teacher's entropy, which has no gradient.
    The action passes as the environment takes it, so the two may scale or squash differently.
    """

    def __init__(self, policy: SavedPolicy) -> None:
        self.policy = policy

    def contents(self) -> Iterable[Tensor]:
        return self.policy.agent.state_dict().values()

    def targets(self, batch: TensorDict, local_state: dict[str, Tensor]) -> Tensor | TensorDict:
        # Seeded from the global generator, which a resume restores.
        generator = torch.Generator(batch["done"].device).manual_seed(int(torch.randint(2**62, [])))
        found = {name: own.clone() for name, own in unpack(batch["action"], "action").items()}
        for pair, rows, record in self.policy.ask(batch, local_state, generator):
            sample = pair.student.as_sample(unpack(record.reshape(-1)[SENT], "action"))
            for name, values in pair.ours.named(sample).items():
                found[name][rows] = values.unflatten(0, record.shape).to(found[name].dtype)
        return pack(found, "action", batch.shape)

    def terms(self, minibatch: TensorDict, targets: Any) -> dict[str, Tensor]:
        taught = minibatch.copy().set("action", targets)
        log_prob = self.policy.student.score_policy(taught)["log_prob"]
        return {"loss": -log_prob, "log_prob": log_prob}


def _distribution(record: TensorDict) -> Tensor:
    stored: Tensor = record["old_distribution"]
    return stored.float() if stored.is_floating_point() else stored  # or it is over items


def _of_team(batch: TensorDict, place: Place) -> TensorDict:
    """Where the batch has what this team's networks gave."""
    return batch["teams", place.team.name] if place.prefix else batch


def _have_like_heads(teacher: Agent, student: Agent) -> bool:
    """Dependent entries are given for one agent's earlier choices, which are not the other's."""
    if any(getattr(getattr(each, "heads", None), "is_chain", False) for each in (teacher, student)):
        return False
    return bool(_heads(student)) and _heads(teacher) == _heads(student)


def _heads(agent: Any) -> list[tuple[Any, ...]]:
    """Each one's kind, and how it scales its samples."""
    return [
        (
            type(head),
            head.distribution_size,
            *(getattr(head, name, torch.zeros(0)).tolist() for name in ("center", "scale")),
        )
        for head in getattr(getattr(agent, "heads", None), "heads", [])
    ]
