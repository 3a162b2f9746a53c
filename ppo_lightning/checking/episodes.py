"""A random policy's episodes: whether they end, and whether any earns more than another."""

import math
from collections import defaultdict

from scipy.stats import binomtest
from tensordict import TensorDict

from ppo_lightning.checking.diagnosis import ALPHA, FEWEST_STEPS, Finding
from ppo_lightning.checking.transitions import counted, ends_episode
from ppo_lightning.reports.summary import number
from ppo_lightning.rollouts.episodes import EpisodeTotals
from ppo_lightning.spaces import Spaces

#: With fewer, a fifth of all episodes could differ, and by chance none be seen to.
FEWEST_EPISODES = 31


class Episodes:
    def __init__(self, spaces: Spaces) -> None:
        self.agents = sum(len(team.agents) for team in spaces.teams) or 1
        #: Steps in all, and in each row.
        self.steps = self.row_steps = 0
        #: As a run logs them: before wrappers change the rewards, and over all of a game's lives.
        self.scores: list[float] = []
        self.lengths: list[int] = []
        #: Each agent's, as training sees them.
        self.returns: dict[int, list[float]] = defaultdict(list)
        self.lowest_reward, self.highest_reward = math.inf, -math.inf
        self.terminations = self.rewarded_steps = 0
        self.totals = EpisodeTotals()

    def add(self, batch: TensorDict) -> None:
        valid, ended, scored = counted(batch), ends_episode(batch), batch["episode_length"] > 0
        self.steps += int(valid.sum())
        self.row_steps += batch.shape[1]
        self.scores += batch["episode_return"][scored].tolist()
        self.lengths += batch["episode_length"][scored].tolist()
        seen = {"reward": batch["reward"] * valid, "done": ended}
        self.totals.add(seen)
        rows, returns = ended.nonzero()[:, 0].tolist(), seen["episode_return"][ended].tolist()
        for row, earned in zip(rows, returns, strict=True):
            self.returns[row % self.agents].append(earned)
        rewards = batch["reward"][valid].tolist()
        self.lowest_reward = min([self.lowest_reward, *rewards])
        self.highest_reward = max([self.highest_reward, *rewards])
        self.rewarded_steps += sum(map(bool, rewards))
        self.terminations += int(batch["terminated"].sum())

    @property
    def count(self) -> int:
        """Of the agent that has finished most."""
        return max(map(len, self.returns.values()), default=0)

    @property
    def differ(self) -> bool:
        """Whether some agent's returns do, by more than rounding."""
        rounding = 1e-6 * max(abs(self.lowest_reward), abs(self.highest_reward))
        return any(
            not math.isclose(min(each), max(each), rel_tol=1e-6, abs_tol=rounding)
            for each in self.returns.values()
        )

    @property
    def reward_is_constant(self) -> bool:
        return self.lowest_reward == self.highest_reward


def no_signal(episodes: Episodes) -> Finding | str | None:
    reward, constant = number(episodes.lowest_reward), episodes.reward_is_constant
    # A constant reward is a signal only where the policy can make an episode longer or shorter.
    useless = constant and not (episodes.terminations and episodes.lowest_reward)
    if episodes.differ and not useless:
        return (
            f"Every step earned {reward}, so only an episode's length counts." if constant else None
        )
    evidence = []
    if constant:
        evidence.append(f"All {episodes.steps:,} steps of a random policy earned {reward}.")
    if episodes.count >= FEWEST_EPISODES and not episodes.differ:
        test = binomtest(0, episodes.count, alternative="less")
        earned = " or ".join(dict.fromkeys(number(each[0]) for each in episodes.returns.values()))
        evidence.append(
            f"All {episodes.count:,} random episodes returned {earned}, so under "
            f"{100 * test.proportion_ci(1 - ALPHA).high:.2g}% of them would return anything else."
        )
    elif not useless or episodes.steps < FEWEST_STEPS:
        too_few = f"Too few episodes ended ({episodes.count}) to judge whether returns differ."
        return too_few if episodes.count else None  # of none, ``endless`` tells
    return Finding(
        "no_signal",
        f"{' '.join(evidence)} PPO learns from differences in return, and has none. If the reward "
        "should have varied, look at how it is computed. If the goal is only hard to reach by "
        "chance, the task needs exploration: add --model.transforms=[RND], and for continuous "
        "actions --model.agent.continuous_head=coloured (--config general has both). Or reward "
        "progress towards the goal, or start some episodes near it.",
    )


def endless(episodes: Episodes, patience: int) -> Finding | str | None:
    """``patience`` is how many steps of each row it takes to say so."""
    if episodes.count:
        return None
    if episodes.row_steps < patience:
        return (
            f"No episode ended in {episodes.row_steps:,} steps, too few to judge whether any does."
        )
    return Finding(
        "endless",
        f"No episode ended in {episodes.row_steps:,} steps, so a run would have no return to "
        "report or to pick its best policy by. Return terminated or truncated, or add a time "
        "limit: max_episode_steps in env_kwargs for a registered id, the wrapper TimeLimit for a "
        "class, or a game's own, such as max_cycles.",
    )
