"""PettingZoo's two kinds of game as one: each step tells what became of some agents."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ppo_lightning.games.making import first_turns
from ppo_lightning.spaces.reading import read_reward


class Report(NamedTuple):
    """What has come of an agent's last action. Unless it is done, it is to act next."""

    agent: Any
    observation: Any
    reward: float
    terminated: bool
    done: bool
    info: Mapping[str, Any]


class Parallel:
    def __init__(self, game: Any) -> None:
        self.game = game

    def reset(self, seed: int | None) -> Iterator[Report]:
        observations, infos = first_turns(self.game.reset(seed=seed))
        for agent in self.game.agents:
            yield Report(
                agent, _observed(observations, agent), 0, False, False, infos.get(agent, {})
            )

    def step(self, actions: dict[Any, Any]) -> Iterator[Report]:
        result = self.game.step(dict(actions))
        if len(result) != 5 or not all(isinstance(part, Mapping) for part in result):
            raise ValueError(
                "step must return five dicts by agent: observations, rewards, terminations, "
                "truncations and infos"
            )
        observations, rewards, terminations, truncations, infos = result
        living = dict.fromkeys(self.game.agents)
        for agent in actions | living:
            terminated = bool(terminations.get(agent))
            done = terminated or bool(truncations.get(agent))
            if done == (agent in living):
                state = "is done, and still in" if done else "is not done, and has left"
                raise ValueError(
                    f"'{agent}' {state} the game's agents; step must remove just those that it "
                    "reports as terminated or truncated"
                )
            if agent in actions and agent not in rewards:
                raise ValueError(f"'{agent}' acted, and rewards has nothing for it; give it 0")
            observation = observations.get(agent) if terminated else _observed(observations, agent)
            reward = read_reward(rewards.get(agent, 0))
            yield Report(agent, observation, reward, terminated, done, infos.get(agent, {}))


class TurnBased:
    #: The game has begun anew by itself, as under PettingZoo's ``MultiEpisodeEnv``.
    has_restarted = False

    def __init__(self, game: Any) -> None:
        self.game = game
        #: Each agent's rewards since its last turn, to hold against what ``last`` says.
        self.earned: dict[Any, float] = {}

    def reset(self, seed: int | None) -> Iterator[Report]:
        if seed is not None or not self.has_restarted:
            self.game.reset(seed=seed)
        self.earned, self.has_restarted = {}, False
        return self._until_a_move()

    def step(self, actions: dict[Any, Any]) -> Iterator[Report]:
        (action,) = actions.values()
        self._move(action)
        return self._until_a_move()

    def _move(self, action: Any) -> None:
        self.earned[self.game.agent_selection] = 0.0
        self.game.step(action)
        for agent, reward in self.game.rewards.items():
            if agent in self.earned:
                self.earned[agent] += read_reward(reward)

    def _until_a_move(self) -> Iterator[Report]:
        while self.game.agents:
            agent = self.game.agent_selection
            observation, reward, terminated, truncated, info = self.game.last()
            reward, done = read_reward(reward), bool(terminated or truncated)
            earned = self.earned.get(agent, reward)
            if math.isfinite(reward) and not math.isclose(
                reward, earned, rel_tol=1e-4, abs_tol=1e-5
            ):
                raise ValueError(
                    f"last() gives '{agent}' {reward:g}, and its rewards since its turn add up to "
                    f"{earned:g}; step must zero the mover's _cumulative_rewards, set rewards, and "
                    "call _accumulate_rewards"
                )
            yield Report(agent, observation, reward, bool(terminated), done, info)
            if not done:
                return
            was_last = len(self.game.agents) == 1
            self._move(None)
            del self.earned[agent]
            if self._is_still_done(agent):
                raise ValueError(
                    f"'{agent}' is done, and step(None) left it in the game's agents; call "
                    "_was_dead_step for it"
                )
            if was_last and self.game.agents:
                self.has_restarted = True
                return

    def _is_still_done(self, agent: Any) -> bool:
        game = self.game
        return agent in game.agents and bool(game.terminations[agent] or game.truncations[agent])


def _observed(observations: Mapping[Any, Any], agent: Any) -> Any:
    if agent not in observations:
        raise ValueError(f"'{agent}' is in the game, and has no observation; give it one")
    return observations[agent]
