"""The standard Atari preprocessing (Mnih et al., 2015), as wrappers to list in a config."""

from typing import Any

import gymnasium as gym

from ppo_lightning.rollouts.making import Env


class EpisodicLife(gym.Wrapper[Any, Any, Any, Any]):
    """Ends the episode when a life is lost, and restarts the game only when it is over."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.lives = 0
        self.continued: tuple[Any, dict[str, Any]] | None = None

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        lost = 0 < info["lives"] < self.lives and not (terminated or truncated)
        self.lives = info["lives"]
        self.continued = (observation, info) if lost else None
        return observation, reward, terminated or lost, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        continued, self.continued = self.continued, None
        if continued and seed is None:
            return continued
        observation, info = self.env.reset(seed=seed, options=options)
        self.lives = info["lives"]
        return observation, info


class FireOnReset(gym.Wrapper[Any, Any, Any, Any]):
    """Presses FIRE at each episode's start, in games that would otherwise wait for it."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        meanings = self.get_wrapper_attr("get_action_meanings")()
        if "FIRE" in meanings:
            observation, _, terminated, truncated, info = self.env.step(meanings.index("FIRE"))
            if terminated or truncated:
                return self.env.reset()
        return observation, info
