"""Imitating team by team. Outside a game with teams, the whole agent is the only one."""

from dataclasses import replace
from typing import Any

from ppo_lightning.agents import Agent
from ppo_lightning.agents.teams import Teams
from ppo_lightning.spaces import Spaces, Team
from ppo_lightning.spaces.teams import Place


def members(agent: Agent, spaces: Spaces) -> list[tuple[Place, Any]]:
    """Where each team's entries lie in a row, and its networks."""
    if isinstance(agent, Teams):
        return list(zip(agent.places, agent.members, strict=True))
    teams = spaces.teams or (Team("all", (), spaces),)
    return [(Place(replace(spaces, teams=teams), 0), agent)]
