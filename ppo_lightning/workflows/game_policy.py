"""A policy that was trained on a game with many agents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppo_lightning.agents import Agent
from ppo_lightning.agents.teams import Teams
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.teams import seats, with_identity
from ppo_lightning.workflows.policy import Policy


class GamePolicy(Policy):
    """Acts as any of the game's agents, and remembers each apart. Each method takes ``agent``."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self.agent, self.spaces, self.seats = agent.eval(), spaces, seats(spaces)
        members = list(agent.members) if isinstance(agent, Teams) else [agent]
        #: For each agent's name, its team's networks as a policy of their own.
        self.policies = {
            name: Policy(members[place.number], place.spaces)
            for name, (place, _) in self.seats.items()
        }

    def reset(self) -> None:
        for policy in self.policies.values():
            policy.reset()

    def predict(self, observation: Any, *, agent: Any = None, **settings: Any) -> Any:
        policy, index = self._seat(agent)
        return policy.predict(with_identity(observation, index), **settings)

    def predict_batch(self, observations: Any, *, agent: Any = None, **settings: Any) -> Any:
        policy, index = self._seat(agent)
        if isinstance(observations, list):
            return policy.predict_batch(
                [with_identity(one, index) for one in observations], **settings
            )
        some = observations
        while isinstance(some, Mapping | tuple):
            some = next(iter(some.values() if isinstance(some, Mapping) else some))
        return policy.predict_batch(
            with_identity(observations, np.full(len(some), index)), **settings
        )

    def action_probabilities(self, observation: Any, *, agent: Any = None, **settings: Any) -> Any:
        policy, index = self._seat(agent)
        return policy.action_probabilities(with_identity(observation, index), **settings)

    def value(self, observation: Any, *, agent: Any = None, state: Any = None) -> float:
        """A critic that was trained with ``use_state`` needs the game's ``state``."""
        policy, index = self._seat(agent)
        return policy.value(with_identity(observation, index, state))

    def of_team(self, name: str | None) -> Policy:
        """One team's networks, which also read ``agent_index``: the agent's place in the team."""
        teams = {team.name: team for team in self.spaces.teams}
        if name not in teams and (name is not None or len(teams) > 1):
            raise SettingError(
                f"name a team with --team, or team= in Python; the teams are {list(teams)}"
            )
        return self.policies[teams[name or next(iter(teams))].agents[0]]

    def to_torchrl(self, env: Any) -> Any:
        raise SettingError("a game's policy is no TorchRL module; use predict_batch for each agent")

    def _seat(self, agent: Any) -> tuple[Policy, int]:
        if str(agent) not in self.seats:
            raise SettingError(f"say whom to act as, with agent= one of {list(self.seats)}")
        return self.policies[str(agent)], self.seats[str(agent)][1]
