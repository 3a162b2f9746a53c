"""A TorchRL collector whose rollouts are responses to prompts."""

import copy
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from tensordict import TensorDict

from ppo_lightning.errors import ContractError, warn
from ppo_lightning.language.agent import LanguageAgent
from ppo_lightning.language.fitting import LongPrompts, encode_prompts
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.responses import (
    Group,
    Response,
    as_batch,
    flattened,
    is_equal,
    reward_metrics,
)
from ppo_lightning.language.reward_checks import quoted
from ppo_lightning.language.rewards import Reward
from ppo_lightning.language.tokens import PADDING, pad_left
from ppo_lightning.language.weighted_rewards import WeightedRewards
from ppo_lightning.rollouts.collector import RolloutCollector
from ppo_lightning.rollouts.environments import PartlyRestored
from ppo_lightning.rollouts.precision import Autocast
from ppo_lightning.runtime import processes

#: The ``group`` of responses that have no score, and so must not move their own group's mean.
DECLINED = -1
#: If the first responses to this many prompts are all declined, the reward is taken to be broken.
PROMPTS_TO_DOUBT = 8
#: So many groups in a row with equal scores are worth a warning.
EQUAL_GROUPS_TO_WARN = 100


class TokenCollector(RolloutCollector):
    """Each row is one whole response. Every prompt comes up once before any comes up again."""

    order: list[int]
    order_seed: int

    def __init__(
        self,
        agent: LanguageAgent,
        prompts: Sequence[Prompt],
        reward: Reward,
        *,
        num_envs: int,
        steps: int,
        unfinished_penalty: float = 0.0,
        greedy: bool = False,
        responses_per_prompt: int = 1,
        drop_equal_groups: bool = False,
        max_refills: int = 0,
        long_prompts: LongPrompts = "refuse",
        max_prompt_tokens: int | None = None,
        signals: Sequence[str] = (),
    ) -> None:
        super().__init__(agent, num_envs, steps, greedy)
        self.policy = agent.policy
        kept = encode_prompts(self.policy, prompts, steps, long_prompts, max_prompt_tokens)
        self.prompts = [prompt for prompt, _ in kept]
        self.encoded = [tokens for _, tokens in kept]
        agent.try_prompts(min(self.encoded, key=len), max(self.encoded, key=len), steps)
        self.reward = WeightedRewards.of(reward)
        self.reward.prepare(self.prompts, self.state.device)
        self.unfinished_penalty = unfinished_penalty
        self.group_size = responses_per_prompt
        self.drop_equal_groups = drop_equal_groups
        self.max_refills = max_refills if drop_equal_groups else 0
        self.signals = signals
        self.equal_in_a_row = 0
        #: All that the latest rollout generated, whether or not it was dropped.
        self.groups: list[Group] = []
        #: The same as text: ``prompt``, ``response``, ``reward`` and more for each response.
        self.samples: list[dict[str, Any]] = []

    def for_evaluation(self, greedy: bool, group_size: int) -> "TokenCollector":
        """Another, not yet seeded, that acts in full precision on the prompts as tokenized here."""
        other = copy.copy(self)
        other.greedy, other.group_size = greedy, group_size
        other.generator = torch.Generator(self.state.device)
        other.autocast = Autocast(self.autocast.device)
        return other

    def share_prompts(self, rank: int) -> None:
        """Take turns with the other processes at the first one's order. All must call it."""
        seeds, texts = zip(*processes.gather((self.order_seed, self._fingerprint)), strict=True)
        if len(set(texts)) == 1:  # otherwise each has been given its own prompts
            self.order_seed, self.drawn, self.stride = seeds[0], rank, len(seeds)

    def rollout(self) -> TensorDict:
        wanted = self.num_envs // self.group_size
        self.groups = self.respond(wanted)
        for _ in range(self.max_refills):
            if missing := wanted - sum(map(self._is_kept, self.groups)):
                self.groups += self.respond(missing)
        self.samples = [response.as_sample() for response in flattened(self.groups)]
        self._require_a_score()
        self._warn_if_always_equal()

        # Where refilling fell short, dropped groups keep the batch's shape, and count in no loss.
        groups = sorted(self.groups, key=self._is_kept, reverse=True)[:wanted]
        batch = as_batch(flattened(groups), self.signals)
        valid, scored = batch["valid"], batch["episode_length"].any(1, keepdim=True)
        kept = valid.new_tensor([[self._is_kept(group)] for group in groups for _ in group])
        batch["valid"] = valid & scored & kept
        if self.group_size > 1:
            group = torch.arange(len(batch), device=valid.device)[:, None] // self.group_size
            batch["group"] = torch.where(scored, group, DECLINED).expand_as(valid).clone()
        return batch

    def respond(self, count: int) -> list[Group]:
        """A group of scored responses to each of the next ``count`` prompts."""
        size = self.group_size
        chosen = [self._next_prompt() for _ in range(count)]
        prompts = [self.prompts[index] for index in chosen for _ in range(size)]
        encoded = [self.encoded[index] for index in chosen for _ in range(size)]
        padded = pad_left(encoded).to(self.state.device)
        with self.autocast.entered():
            tokens, log_probs = self.policy.generate(padded, self.steps, self.sampling)
        finished = self.policy.has_ended(padded, tokens).tolist()
        lengths = (tokens != PADDING).sum(1).tolist()
        texts = list(map(self.policy.decode, encoded, tokens.tolist()))
        with Autocast(self.autocast.device).entered():
            parts = self.reward.scores_by_name(prompts, texts)
        scores = map(self._score, map(self.reward.total, parts), finished)
        columns = (prompts, encoded, tokens, log_probs, texts, lengths, finished, scores, parts)
        responses = [Response(*row) for row in zip(*columns, strict=True)]
        return [responses[start : start + size] for start in range(0, len(responses), size)]

    def metrics(self) -> dict[str, float]:
        if not self.groups:
            return {}
        metrics = reward_metrics(flattened(self.groups))
        if self.group_size > 1:
            metrics["groups/equal"] = fmean(map(is_equal, self.groups))
        if self.drop_equal_groups:
            kept = sum(map(self._is_kept, self.groups))
            metrics["groups/dropped"] = len(self.groups) - kept
            metrics["groups/missing"] = self.num_envs // self.group_size - kept
        return metrics

    def _is_kept(self, group: Group) -> bool:
        return not (self.drop_equal_groups and is_equal(group))

    def _score(self, total: float | None, finished: bool) -> float | None:
        return total if total is None or finished else total - self.unfinished_penalty

    def _require_a_score(self) -> None:
        """A function that lacks its ``return`` would otherwise decline the whole run."""
        responses = flattened(self.groups)
        first = responses[0]
        telling = len(self.groups) >= min(len(self.prompts), PROMPTS_TO_DOUBT)
        if self.steps_taken == 0 and telling and all(each.score is None for each in responses):
            raise ContractError(
                f"the reward gave a finite number for none of the first {len(responses)} "
                f"responses, and None for each, as for {quoted(first.prompt, first.text)}. "
                "Check that it has a return statement"
            )

    def _warn_if_always_equal(self) -> None:
        for group in self.groups if self.group_size > 1 else ():
            self.equal_in_a_row = self.equal_in_a_row + 1 if is_equal(group) else 0
            if self.equal_in_a_row == EQUAL_GROUPS_TO_WARN:
                warn(
                    f"In each of the last {EQUAL_GROUPS_TO_WARN} groups all scores were equal, so "
                    "comparing responses teaches nothing. Unless the task is solved, check the "
                    "reward, or raise rollout_steps or the temperature."
                )

    def _next_prompt(self) -> int:
        passes, at = divmod(self.drawn, len(self.prompts))
        if at < self.stride or not self.order:
            shuffling = torch.Generator().manual_seed(self.order_seed + 1_000_003 * passes)
            self.order = torch.randperm(len(self.prompts), generator=shuffling).tolist()
        self.drawn += self.stride
        return self.order[at]

    def restart(self, seed: int) -> None:
        self.order_seed = seed + 1  # not the seed that tokens are drawn with
        self.drawn, self.stride, self.order = 0, 1, []

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        state.update(order_seed=self.order_seed, drawn=self.drawn, stride=self.stride)
        return state | {"prompts": self._fingerprint}

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.order_seed, self.drawn, self.order = state_dict["order_seed"], state_dict["drawn"], []
        self.stride = state_dict.get("stride", 1)  # earlier, each process had its own order
        # Equal files can give other tokens, as with a chat template that holds the date.
        if state_dict["prompts"] != self._fingerprint:
            raise PartlyRestored("the prompts' tokens have changed")

    @cached_property
    def _fingerprint(self) -> int:
        return zlib.crc32(repr(self.encoded).encode())

    def shutdown(self, *_: Any, **__: Any) -> None:
        self.groups, self.samples = [], []
