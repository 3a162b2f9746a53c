"""A trained agent, rebuilt from a checkpoint alone."""

import os
from typing import Any

import torch

from ppo_lightning.agents.base import Agent
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import checkpoints
from ppo_lightning.storage.recipes import from_recipe
from ppo_lightning.storage.state.attributes import Attributes
from ppo_lightning.storage.trust import reading_runs


def load_agent(path: str | os.PathLike[str]) -> tuple[Agent, Spaces]:
    """Another run's agent, as an opponent or a teacher, and the spaces that it was trained on."""
    with reading_runs(path):
        return agent_from(checkpoints.read_checkpoint(path))


def agent_from(checkpoint: dict[str, Any], agent: Agent | None = None) -> tuple[Agent, Spaces]:
    """``agent``, newly made, stands in for the one that the checkpoint describes."""
    saved = checkpoint[checkpoints.KEY]
    if agent is None:
        if saved["agent"] is None:
            raise SettingError(
                "this checkpoint cannot rebuild its agent; use load_policy(path, agent=...)"
            )
        agent = from_recipe(saved["agent"], Agent, torch.nn.Module)
        if not isinstance(agent, Agent):
            raise SettingError(
                "the checkpoint does not describe an Agent; use load_policy(path, agent=...)"
            )
    spaces = Spaces.from_plain(saved["spaces"])
    with torch.random.fork_rng(devices=[]):  # the first weights are thrown away
        agent.build_for(spaces, critic=saved["critic"])
    flaws = Attributes.of_agent(agent).restore(saved.get("attributes", {}), torch.device("cpu"))
    if "NormalizeObservation" in str(
        (saved.get("data") or {}).get("init_args", {}).get("wrappers")
    ):
        flaws.append("an earlier release did not save NormalizeObservation's statistics")
    for flaw in flaws:
        warn(f"The agent may not act as it did in training: {flaw}.")
    weights = checkpoint["state_dict"].items()
    try:
        agent.load_state_dict(
            {k.removeprefix("agent."): v for k, v in weights if k.startswith("agent.")}
        )
    except RuntimeError as error:
        raise SettingError(
            f"the saved weights do not fit {type(agent).__name__} as it is now: {error}; "
            "restore the class as it was in training"
        ) from error
    return agent.eval(), spaces
