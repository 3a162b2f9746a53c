"""Starting a new run from another's weights and normalisers."""

import inspect
import os
from typing import Any

import torch

from ppo_lightning.agents import Agent
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead
from ppo_lightning.algorithms import building
from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.component import Component
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime import processes
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import checkpoints, digests
from ppo_lightning.storage.migrations import migrate_checkpoint
from ppo_lightning.storage.recipes import recipe_or_none
from ppo_lightning.storage.state.attributes import Attributes
from ppo_lightning.storage.trust import reading_runs
from ppo_lightning.workflows.matching import Weights, in_new_places

#: Agent settings that do not change what given weights compute.
HARMLESS = {"freeze_normalizer", "initial_log_std", "orthogonal_init", "sequence_length"}
HARMLESS |= {"reference", "responses_per_pass", "gradient_checkpointing"}


def warm_start(
    model: OnPolicy,
    data: Rollouts,
    path: str | os.PathLike[str],
    *,
    reset_critic: bool = False,
    reset_noise: bool = False,
    trust: bool = False,
) -> None:
    """Load a run's weights and normalisers into ``model``, before ``fit``.

    The optimiser, the schedules and the coefficients start anew.
    """
    checkpoint = checkpoints.read_checkpoint(path, lazily=processes.count() > 1)  # for shards
    saved = checkpoint[checkpoints.KEY]
    migrate_checkpoint(checkpoint, saved)
    with reading_runs(path, trust=trust):
        trained = Spaces.from_plain(saved["spaces"])
    data.read_as(trained)
    if model.spaces is not None:
        building.take_rules(model, trained)
    model.build(data)
    _warn_of_another_agent(model, saved, path, reset_critic)
    Attributes.of_agent(model.agent).restore(saved.get("attributes", {}), model.device)
    weights = in_new_places(model, checkpoint["state_dict"], saved["classes"])
    fresh = _of_the_critic(model) if reset_critic or not saved["critic"] else set()
    weights |= _as_normalized_values(model, weights)
    loaded = {}
    # A language model's state dict holds a frozen weight only once it has changed.
    stored = {name: own for name, own in model.agent.named_parameters("agent") if name in weights}
    for name, own in (model.state_dict(keep_vars=True) | stored).items():
        shape = getattr(own, "shape", None)
        fits = name in weights and getattr(weights[name], "shape", None) == shape
        if id(own) in fresh:
            continue
        if name.startswith("agent."):
            if not fits:
                raise SettingError(
                    f"{path} has no weights of shape {list(own.shape)} for '{name}'; keep the "
                    "agent's settings as they were in that run, or reset a critic that differs"
                )
            loaded[name] = weights[name]
        elif fits and (getattr(own, "requires_grad", False) or _is_statistic(model, name, own)):
            loaded[name] = weights[name]
    # A normaliser's units are in a state dict only once they differ from 1.
    units = {
        f"{name.removesuffix('variance')}unit" for name in loaded if name.endswith(".variance")
    }
    loaded |= {name: weights[name] for name in units & weights.keys()}
    model.load_state_dict(loaded, strict=False)
    model.started_from = digests.of_tensors(filter(torch.is_tensor, loaded.values()))
    model.parent_variant = checkpoint.get("variant_digest")
    if reset_noise:
        try:
            model.agent.reset_exploration()
        except NotImplementedError as error:
            raise SettingError(f"reset_noise: {error}; raise entropy.weight instead") from error


def _warn_of_another_agent(
    model: OnPolicy, saved: dict[str, Any], path: object, reset_critic: bool
) -> None:
    before, now = map(_settings, (saved["agent"], recipe_or_none(model.agent)))
    harmless = HARMLESS | ({"shared"} if now.get("shared") is None else set())
    if reset_critic or before.get("value_head") is None:
        harmless.add("value_head")
    if reset_critic:
        harmless |= {"critic_sizes", "critic_activation", "critic_layer_norm"}
    if before and now:
        # A recipe lacks the settings that came later, and those that a subclass only hands on.
        before, now = (_defaults(model.agent) | each for each in (before, now))
    changed = [key for key in before.keys() - harmless if now.get(key, before[key]) != before[key]]
    if changed:
        warn(
            f"The agent differs from that of {path} ({', '.join(sorted(changed))}), so the loaded "
            "weights may no longer act as they did."
        )


def _as_normalized_values(model: OnPolicy, weights: Weights) -> Weights:
    """A linear output is a ``NormalizedValue`` whose statistics have not moved yet."""
    converted: Weights = {}
    for name, head in model.named_modules():
        if type(head) is NormalizedValue and f"{name}.weight" in weights:
            converted |= head.state_dict(prefix=f"{name}.")
            for key in ("weight", "bias"):
                converted[f"{name}.layer.{key}"] = weights[f"{name}.{key}"]
    return converted


def _settings(recipe: dict[str, Any] | None) -> dict[str, Any]:
    """With the class's bare name, since its module may have moved."""
    if recipe is None:
        return {}
    return {"class": recipe["class_path"].rpartition(".")[2], **recipe.get("init_args", {})}


def _defaults(agent: Agent) -> dict[str, Any]:
    classes = [cls for cls in reversed(type(agent).__mro__) if issubclass(cls, Agent)]
    return {
        name: recipe_or_none(parameter.default)
        for cls in classes
        for name, parameter in inspect.signature(cls).parameters.items()
        if parameter.default is not parameter.empty
    }


def _of_the_critic(model: OnPolicy) -> set[int]:
    heads = [part for part in model.modules() if isinstance(part, ValueHead)]
    held = [value for head in heads for value in head.state_dict(keep_vars=True).values()]
    return set(map(id, [*model.agent.critic_parameters(), *held]))


def _is_statistic(model: OnPolicy, name: str, value: Any) -> bool:
    """A buffer of a component's layer, or one that a transform or a stream keeps itself."""
    place = name.rpartition(".")[0]
    owner = dict(model.named_modules(remove_duplicate=False)).get(place)
    if not isinstance(owner, Component):
        return bool(place)
    is_coefficient = getattr(value, "ndim", None) == 0
    return name.startswith(("transforms.", "streams.")) and not is_coefficient
