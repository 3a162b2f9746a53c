"""Vector wrappers to list in a config."""

from typing import Any

from gymnasium.vector import VectorWrapper

from ppo_lightning.rollouts.making import copied


class LastSeenAsFinal(VectorWrapper):
    """For a same-step simulator with no final observations: the one before stands in for each."""

    seen: Any = None

    def reset(self, **settings: Any) -> Any:
        observation, info = self.env.reset(**settings)
        self.seen = copied(observation)
        return observation, info

    def step(self, actions: Any) -> Any:
        observation, *result, info = self.env.step(actions)
        info, self.seen = {**info, "final_obs": self.seen}, copied(observation)
        return observation, *result, info
