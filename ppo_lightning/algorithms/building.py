"""Making an algorithm's networks once the spaces are known, and checking that everything fits."""

from typing import TYPE_CHECKING, Any

from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ppo_lightning.agents import Agent
from ppo_lightning.agents.teams import Teams
from ppo_lightning.algorithms import streaming
from ppo_lightning.algorithms.continuing import note_new_components
from ppo_lightning.batch import require_whole_sequences
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime import private, processes
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage.recipes import recipe_or_none

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


def build_networks(module: "OnPolicy", spaces: Spaces, critic: bool) -> None:
    """An agent that another module has trained, or that was loaded, keeps its weights."""
    if len(spaces.teams) > 1 and not isinstance(module.agent, Teams):
        module.agent = Teams(module.agent)
    agent, name = module.agent, type(module.agent).__name__
    built_for = agent.built_for
    if built_for is not None and built_for[0].matches(spaces) and built_for[1] >= critic:
        rank_zero_info(f"The {name} has its networks already, and keeps their weights.")
        spaces, critic = spaces.read_as(built_for[0]), built_for[1]
        agent.built_for = (spaces, critic)
    else:
        before = set(agent.parameters())
        agent.build_for(spaces, critic=critic)
        if built_for is not None:
            warn(f"The {name} had networks for other spaces or for no critic, and starts anew.")
        elif before - set(agent.parameters()):
            warn(
                f"The {name}'s build has replaced weights that it had already. To build it ahead "
                "of fit and keep them, call agent.build_for(spaces, critic=True)."
            )
    module.spaces, module.has_critic = spaces, critic


def take_rules(module: "OnPolicy", trained: Spaces) -> None:
    """The networks were made before the checkpoint was read, and so by today's rules."""
    assert module.spaces is not None
    before, spaces = module.spaces, module.spaces.read_as(trained)
    pairs = list(zip(before.observation, spaces.observation, strict=True))
    if any(ours.is_image != theirs.is_image for ours, theirs in pairs):
        module.agent.build_for(spaces, critic=module.has_critic)
    for layer in module.agent.modules():
        if isinstance(layer, RunningMoments) and any(theirs.rules == 1 for _, theirs in pairs):
            layer.any_scale = False
    module.spaces, module.agent.built_for = spaces, (spaces, module.has_critic)


def agree_on_spaces(module: "OnPolicy") -> None:
    """Each process has found its own origins, and a clock gives each another."""
    assert module.spaces is not None
    if processes.count() > 1:
        take_rules(module, Spaces.from_plain(processes.gather(module.spaces.to_plain())[0]))
    module.data.read_as(module.spaces)
    for entry in module.spaces.observation:
        if entry.origin is not None:
            rank_zero_info(
                f"'{entry.name}' holds large numbers that change little, so the batch holds them "
                f"less {entry.origin.ravel()[:6].tolist()}."
            )


def forget_networks(module: "OnPolicy") -> None:
    """Another agent is taking the slot, and will be built in its turn."""
    trainer: Any = private.attached_trainer(module)
    if trainer is not None and getattr(trainer.datamodule, "collector", None) is not None:
        raise SettingError(
            "the agent cannot be replaced while fit runs; load weights into it, or end this fit"
        )
    module.spaces = None


def check_components(module: "OnPolicy") -> None:
    """They may be replaced at any time, so this runs before each rollout too."""
    _require_critic(module)
    module.find_components()
    streaming.require_unscheduled(module.components.streams, module.schedules)
    module.coefficients.follow(module.components)
    module.coefficients.require_known(module.schedules, is_built=module.spaces is not None)
    if module.spaces is not None:
        note_new_components(module)


def _require_critic(module: "OnPolicy") -> None:
    has_loss = "value_loss" in module.objectives
    if module.spaces is None:
        module.has_critic = has_loss
    if has_loss and not module.has_critic:
        raise SettingError(
            "value_loss needs a critic, and the agent was built without one; "
            "give value_loss before the first fit, or make a new model"
        )
    if module.estimator.needs_values and not module.has_critic:
        raise SettingError(
            f"{type(module.estimator).__name__} needs a critic, and value_loss is null; keep "
            "value_loss, or use MonteCarlo with baseline=false"
        )


def require_fitting(module: "OnPolicy", data: Rollouts) -> None:
    assert module.spaces is not None
    data.read_as(module.spaces)
    length = module.agent.sequence_length
    require_whole_sequences("rollout_steps", data.rollout_steps, length or 1)
    minibatch_size = getattr(module, "minibatch_size", None)
    if minibatch_size is not None and minibatch_size < data.rows * data.rollout_steps:
        require_whole_sequences("minibatch_size", minibatch_size, length or data.rollout_steps)
    streaming.require_signals(module.components.streams, data)


def warn_if_not_plain(agent: Agent) -> None:
    if recipe_or_none(agent) is None:
        warn(
            f"An argument of {type(agent).__name__} is not plain data, so checkpoints "
            "cannot rebuild it. Load them with load_policy(path, agent=...)."
        )


def switch_off_dropout(agent: Agent) -> None:
    """Eval mode, except for torch's recurrent layers: cuDNN refuses their backward pass in it."""
    agent.eval()
    for layer in agent.modules():
        if isinstance(layer, nn.RNNBase):
            layer.train().dropout = 0.0
