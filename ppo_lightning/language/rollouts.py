"""The data module for language models."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.language.agent import LanguageAgent
from ppo_lightning.language.collector import TokenCollector
from ppo_lightning.language.prompts import Prompt, read_prompts
from ppo_lightning.language.rewards import FunctionReward, Reward
from ppo_lightning.language.tokens import TOKEN_SPACES
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.spaces import Spaces


class TokenRollouts(Rollouts):
    """Responses of a ``LanguageAgent`` to prompts. A step is one generated token.

    Args:
        prompts: A .txt, .jsonl or .csv file.
        reward: A ``Reward``, or a function of ``prompt`` and ``response`` as ``my_file.function``.
        eval_prompts: A file of other prompts, for evaluation. By default, ``prompts``.
        num_envs: Responses in each rollout, in each process.
        rollout_steps: The most tokens in a response. One that is cut there is scored as it stands.
        total_steps: Tokens to generate, over all processes.
        unfinished_penalty: Taken off the reward of a response that was cut.
    """

    argument_classes = (Reward,)

    def __init__(
        self,
        prompts: str,
        reward: Reward | str | Callable[..., float],
        eval_prompts: str | None = None,
        num_envs: int = 32,
        rollout_steps: int = 64,
        total_steps: int = 100_000,
        unfinished_penalty: float = 0.0,
    ) -> None:
        super().__init__(num_envs, rollout_steps, total_steps)
        require_range("unfinished_penalty", unfinished_penalty, 0)
        self.prompts = str(prompts)
        self.eval_prompts = str(eval_prompts or prompts)
        self.reward = reward if isinstance(reward, Reward) else FunctionReward(reward)
        self.unfinished_penalty = unfinished_penalty

    @cached_property
    def for_training(self) -> list[Prompt]:
        return read_prompts(self.prompts)

    @cached_property
    def for_evaluation(self) -> list[Prompt]:
        same = self.eval_prompts == self.prompts
        return self.for_training if same else read_prompts(self.eval_prompts)

    def read_spaces(self) -> Spaces:
        return TOKEN_SPACES

    def require_suitable(self, agent: Acting) -> None:
        if not isinstance(agent, LanguageAgent):
            raise SettingError(
                f"{type(agent).__name__} cannot read prompts; add --model.agent=LanguageAgent"
            )
        _ = self.for_training, self.for_evaluation  # a bad file is refused before a download

    def make_collector(self, agent: Acting) -> TokenCollector:
        if self.for_evaluation is not self.for_training:
            self._collector(agent, self.for_evaluation, 1)  # refuses now what would fail later
        return self._collector(agent, self.for_training, self.num_envs)

    def evaluate(
        self, agent: Acting, episodes: int, seed: int, sample: bool = False
    ) -> list[float]:
        return [row["reward"] for row in self.respond(agent, episodes, seed, sample)]

    def respond(
        self, agent: Acting, count: int, seed: int, sample: bool = False
    ) -> list[dict[str, Any]]:
        """``prompt``, ``response`` and ``reward`` for ``count`` of the evaluation prompts."""
        collector = self._collector(
            agent, self.for_evaluation, min(count, self.num_envs), greedy=not sample
        )
        collector.set_seed(seed)
        rows: list[dict[str, Any]] = []
        while len(rows) < count:
            collector.rollout()
            rows += collector.samples
        return rows[:count]

    def samples(self) -> list[dict[str, Any]]:
        return self.collector.samples if isinstance(self.collector, TokenCollector) else []

    def _collector(
        self, agent: Acting, prompts: Sequence[Prompt], rows: int, greedy: bool = False
    ) -> TokenCollector:
        assert isinstance(agent, LanguageAgent)
        return TokenCollector(
            agent,
            prompts,
            self.reward,
            num_envs=rows,
            steps=self.rollout_steps,
            unfinished_penalty=self.unfinished_penalty,
            greedy=greedy,
        )
