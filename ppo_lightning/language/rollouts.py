"""The data module for language models."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, get_args

import torch
from tensordict import TensorDict

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.language.agent import LanguageAgent
from ppo_lightning.language.collector import TokenCollector
from ppo_lightning.language.fitting import LongPrompts
from ppo_lightning.language.prompts import Prompt, digest_of, load_prompts
from ppo_lightning.language.responses import Group, as_batch, flattened
from ppo_lightning.language.rewards import Reward, as_reward
from ppo_lightning.language.summary import Passing, all_declined, pass_rates, summarize
from ppo_lightning.language.tokens import TOKEN_SPACES
from ppo_lightning.language.weighted_rewards import WeightedRewards
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.collector import RolloutCollector
from ppo_lightning.rollouts.evaluation import Request, Results, details_of
from ppo_lightning.rollouts.infos import signal_names
from ppo_lightning.runtime import processes
from ppo_lightning.spaces import Spaces


class TokenRollouts(Rollouts):
    """Responses of a ``LanguageAgent`` to prompts. A step is one generated token.

    Args:
        prompts: A .txt, .jsonl or .csv file; or a list, table or finite stream of texts or rows.
        reward: A ``Reward``, or a function of ``prompt`` and ``response`` as ``my_file.function``.
        eval_prompts: Other prompts, for evaluation. By default, ``prompts``.
        num_envs: Responses in each rollout, in each process.
        rollout_steps: The most tokens in a response. One that is cut there is scored as it stands.
        total_steps: Tokens to generate, over all processes, those of dropped groups included.
        unfinished_penalty: Taken off the reward of a response that was cut.
        responses_per_prompt: The size of a group. With 2 or more, the batch gains ``group``.
        drop_equal_groups: Replace each group whose scores are all equal by one to a new prompt.
        max_refills: How often a rollout may do so. It then trains on the groups that it has.
        long_prompts: For a prompt that is too long: ``refuse`` the run, ``skip`` the prompt, or
            ``cut`` the start of its text.
        max_prompt_tokens: What is too long. By default, what leaves no room for a response.
        signals: Names of ``WeightedRewards`` that a stream or a Constraint reads, at each
            response's last token. Give one a weight of 0 to keep it out of the reward.
    """

    argument_classes = (Reward,)
    is_text = True

    def __init__(
        self,
        prompts: str | Sequence[Any],
        reward: Reward | str | Callable[..., Any],
        eval_prompts: str | Sequence[Any] | None = None,
        num_envs: int = 32,
        rollout_steps: int = 64,
        total_steps: int = 100_000,
        unfinished_penalty: float = 0.0,
        responses_per_prompt: int = 1,
        drop_equal_groups: bool = False,
        max_refills: int = 3,
        long_prompts: LongPrompts = "refuse",
        max_prompt_tokens: int | None = None,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(num_envs, rollout_steps, total_steps)
        require_range("unfinished_penalty", unfinished_penalty, 0)
        require_range("responses_per_prompt", responses_per_prompt, 1)
        require_range("max_refills", max_refills, 0)
        if max_prompt_tokens is not None:
            require_range("max_prompt_tokens", max_prompt_tokens, 1)
        if long_prompts not in get_args(LongPrompts):
            raise SettingError(f"long_prompts={long_prompts!r} is not one of refuse, skip and cut")
        if num_envs % responses_per_prompt:
            raise SettingError(
                f"num_envs={num_envs} counts responses, which come in groups of "
                f"responses_per_prompt={responses_per_prompt}; use a multiple of it"
            )
        if drop_equal_groups and responses_per_prompt == 1:
            raise SettingError("drop_equal_groups needs responses_per_prompt of 2 or more")
        self.prompts = _path_as_text(prompts)
        self.eval_prompts = self.prompts if eval_prompts is None else _path_as_text(eval_prompts)
        self.reward = as_reward(reward)
        self.signals = signal_names(signals, ["finished"])
        for name in self.signals:
            if name not in (names := list(WeightedRewards.of(self.reward).rewards)):
                raise SettingError(f"signals names '{name}'; use one of the rewards, {names}")
        self.unfinished_penalty = unfinished_penalty
        self.responses_per_prompt = responses_per_prompt
        self.drop_equal_groups = drop_equal_groups
        self.max_refills = max_refills
        self.long_prompts = long_prompts
        self.max_prompt_tokens = max_prompt_tokens
        #: While ``fit`` runs, the agent and the evaluation prompts as tokenized for it.
        self._evaluated: tuple[Acting, TokenCollector] | None = None
        #: The places in an evaluation's order that this process takes: the first, and the stride.
        self._share = (0, 1)

    @cached_property
    def for_training(self) -> list[Prompt]:
        return load_prompts(self.prompts)

    @cached_property
    def for_evaluation(self) -> list[Prompt]:
        if self._has_no_other_prompts:
            return self.for_training
        return load_prompts(self.eval_prompts, "eval_prompts")

    @property
    def _has_no_other_prompts(self) -> bool:
        if isinstance(self.eval_prompts, str) and isinstance(self.prompts, str):
            return self.eval_prompts in ("", self.prompts)
        is_blank = isinstance(self.eval_prompts, str) and not self.eval_prompts
        return is_blank or self.eval_prompts is self.prompts

    def source_digests(self) -> dict[str, str]:
        return self._prompts_digests | self.reward.source_digests()

    @cached_property
    def _prompts_digests(self) -> dict[str, str]:
        found = {"the prompts": digest_of(self.for_training)}
        if self.for_evaluation is not self.for_training:
            found["the evaluation prompts"] = digest_of(self.for_evaluation)
        return found

    @property
    def group_size(self) -> int:
        return self.responses_per_prompt

    def read_spaces(self) -> Spaces:
        return TOKEN_SPACES

    def require_suitable(self, agent: Acting) -> None:
        if not isinstance(agent, LanguageAgent):
            raise SettingError(
                f"{type(agent).__name__} cannot read prompts; add --model.agent=LanguageAgent"
            )
        _ = self.for_training, self.for_evaluation  # a bad file is refused before a download

    def make_collector(self, agent: Acting) -> TokenCollector:
        other = None
        if self.for_evaluation is not self.for_training:
            other = self._collector(agent, self.for_evaluation)  # refuses now what would fail later
        collector = self._collector(
            agent,
            self.for_training,
            responses_per_prompt=self.responses_per_prompt,
            drop_equal_groups=self.drop_equal_groups,
            max_refills=self.max_refills,
            signals=self.signals,
        )
        self._evaluated = agent, collector if other is None else other
        return collector

    def start(self, agent: Acting, seed: int) -> RolloutCollector:
        collector = super().start(agent, seed)
        if isinstance(collector, TokenCollector) and self.trainer is not None:
            collector.share_prompts(self.trainer.global_rank)
        return collector

    def stop(self) -> None:
        super().stop()
        self._evaluated = None

    def played(self, rollout: TensorDict) -> TensorDict:
        if not isinstance(self.collector, TokenCollector) or not self.collector.groups:
            return rollout
        responses = flattened(self.collector.groups)
        whole = not self.drop_equal_groups and all(each.score is not None for each in responses)
        return rollout if whole else as_batch(responses, self.signals)

    def rollout_metrics(self) -> dict[str, float]:
        return self.collector.metrics() if isinstance(self.collector, TokenCollector) else {}

    def samples(self) -> list[dict[str, Any]]:
        return self.collector.samples if isinstance(self.collector, TokenCollector) else []

    def evaluate(
        self, agent: Acting, episodes: int, seed: int, sample: bool = False
    ) -> list[float]:
        samples = self.respond(agent, episodes, seed, sample)
        own = [each["reward"] for each in samples if each["reward"] is not None]
        is_shared = self._share[1] > 1
        if not (any(processes.gather(bool(own))) if is_shared else own):
            raise all_declined()
        return Results(own, **details_of(samples))

    def evaluate_request(self, agent: Acting, request: Request) -> list[float]:
        request.allow_only("prompts", "pass_at")
        if request.prompts is not None:
            self.eval_prompts = request.prompts
        if request.pass_at is None:
            return self.evaluate(agent, request.episodes, request.seed, request.sample)
        passing = Passing(request.pass_at, request.pass_score, request.pass_reward)
        returns, details = self.assess(agent, request.episodes, request.seed, passing=passing)
        return Results(returns, **details)

    def evaluate_share(
        self, agent: Acting, episodes: int, seeds: Sequence[int], rank: int
    ) -> list[float]:
        """Together, the processes answer the prompts that the first would have answered alone."""
        self._share = (rank, len(seeds))
        try:
            return self.evaluate(agent, episodes, seeds[0])
        finally:
            self._share = (0, 1)

    def assess(
        self,
        agent: Acting,
        count: int,
        seed: int,
        sample: bool = False,
        passing: Passing | None = None,
    ) -> tuple[list[float], dict[str, Any]]:
        """The returns on ``count`` evaluation prompts; and each reward, lengths and pass@k."""
        names = list(WeightedRewards.of(self.reward).rewards)
        if passing and passing.reward not in (None, *names):
            raise SettingError(f"pass_reward='{passing.reward}' is not one of the rewards, {names}")
        size = passing.responses if passing else 1
        groups = self.respond_in_groups(agent, count, size, seed, sample or passing is not None)
        returns = [each.score for each in flattened(groups) if each.score is not None]
        if not returns:
            raise all_declined()
        return returns, self._details(groups) | (pass_rates(groups, passing) if passing else {})

    def _details(self, groups: Sequence[Group]) -> dict[str, Any]:
        return summarize(groups) | {"training_prompts": self._has_no_other_prompts}

    def respond(
        self, agent: Acting, count: int, seed: int, sample: bool = False
    ) -> list[dict[str, Any]]:
        """``prompt``, ``response`` and ``reward`` for ``count`` of the evaluation prompts."""
        groups = self.respond_in_groups(agent, count, 1, seed, sample)
        samples = [response.as_sample() for response in flattened(groups)]
        return Results(samples, **self._details(groups)) if groups else samples

    def respond_in_groups(
        self, agent: Acting, count: int, size: int, seed: int, sample: bool = False
    ) -> list[Group]:
        """``size`` responses to each of ``count`` evaluation prompts.

        Only single samples go on past the last prompt. A greedy response would be the same again.
        """
        if self._evaluated is not None and self._evaluated[0] is agent:
            prepared = self._evaluated[1]
        else:
            prepared = self._collector(agent, self.for_evaluation)
        collector = prepared.for_evaluation(greedy=not sample, group_size=size)
        collector.set_seed(seed)
        collector.drawn, collector.stride = self._share
        if size > 1 or not sample:
            count = min(count, len(collector.prompts))
        count = len(range(collector.drawn, count, collector.stride))
        at_once = min(count, max(1, self.num_envs // size))
        groups: list[Group] = []
        while len(groups) < count:
            with torch.no_grad():
                groups += collector.respond(at_once)
        return groups[:count]

    def _collector(
        self, agent: Acting, prompts: Sequence[Prompt], **settings: Any
    ) -> TokenCollector:
        assert isinstance(agent, LanguageAgent)
        return TokenCollector(
            agent,
            prompts,
            self.reward,
            num_envs=self.num_envs,
            steps=self.rollout_steps,
            unfinished_penalty=self.unfinished_penalty,
            long_prompts=self.long_prompts,
            max_prompt_tokens=self.max_prompt_tokens,
            **settings,
        )


def _path_as_text(prompts: Any) -> Any:
    return str(prompts) if isinstance(prompts, os.PathLike) else prompts
