"""This library's entry in a checkpoint: what an algorithm writes there, and how it reads it."""

from typing import Any

from ppo_lightning.algorithms import building
from ppo_lightning.algorithms.episodes import Episodes
from ppo_lightning.objectives import Objective
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage.checkpoints import FORMAT_VERSION
from ppo_lightning.storage.recipes import recipe_or_none
from ppo_lightning.storage.state.attributes import Attributes
from ppo_lightning.transforms import Transform


def policy_record(module: Any) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "agent": recipe_or_none(module.agent),
        "critic": module.has_critic,
        "spaces": module.spaces.to_plain(),
        "data": recipe_or_none(module.data),
        "rollout_steps": module.data.rollout_steps,
        "env_steps": module.env_steps,
        "seed": module.seed,
        "configured": module.coefficients.configured,
        "scheduled": list(module.schedules),
        "started_from": module.started_from,
        "parent_variant": module.parent_variant,
        "classes": part_classes(module),
        "attributes": Attributes.of_agent(module.agent).capture(),
    }


def part_classes(module: Any) -> dict[str, str]:
    """The class of each objective, transform and stream, by its place among the weights."""
    named = module.named_modules()
    return {
        name: type(part).__name__ for name, part in named if isinstance(part, Objective | Transform)
    }


def take_networks(module: Any, saved: dict[str, Any]) -> None:
    """Shape the networks as they were saved, so that the weights will fit."""
    spaces = Spaces.from_plain(saved["spaces"])
    if module.spaces is None:  # load_from_checkpoint, which knows no data module
        building.build_networks(module, spaces, critic=saved["critic"])
    building.take_rules(module, spaces)


def progress_record(module: Any) -> dict[str, Any]:
    return {
        "elapsed": module.elapsed,
        "episodes": list(module.episodes.latest),
        "schedules": {
            name: {key: float(value) for key, value in schedule.state.items()}
            for name, schedule in module.schedules.items()
            if schedule.state
        },
        "learners": {
            name: learner.optimizer_state() for name, learner in module.components.learners.items()
        },
    }


def take_progress(module: Any, saved: dict[str, Any]) -> None:
    module.env_steps, module.seed = saved["env_steps"], saved["seed"]
    module.episodes = Episodes(saved["episodes"])
    for name in module.schedules.keys() & saved.get("schedules", {}).keys():
        module.schedules[name].state = saved["schedules"][name]
    for name, learner in module.components.learners.items():
        learner.restart(saved.get("learners", {}).get(name))
