"""A TorchRL collector whose rollouts are responses to prompts."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from tensordict import TensorDict

from ppo_lightning.errors import ContractError
from ppo_lightning.language.agent import LanguageAgent
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.rewards import Reward
from ppo_lightning.language.tokens import PADDING, fold, pad_left
from ppo_lightning.rollouts.collector import RolloutCollector
from ppo_lightning.rollouts.environments import CannotSnapshot


class TokenCollector(RolloutCollector):
    """Each row is one whole response. Every prompt comes up once before any comes up again."""

    order: list[int]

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
    ) -> None:
        super().__init__(agent, num_envs, steps, greedy)
        self.policy = agent.policy
        self.prompts = prompts
        self.encoded = [self.policy.encode(prompt, steps) for prompt in prompts]
        self.reward = reward
        self.reward.prepare(prompts, self.state.device)
        self.unfinished_penalty = unfinished_penalty
        #: The latest rollout as text: ``prompt``, ``response`` and ``reward`` for each row.
        self.samples: list[dict[str, Any]] = []

    def rollout(self) -> TensorDict:
        chosen = [self._next_prompt() for _ in range(self.num_envs)]
        encoded = [self.encoded[index] for index in chosen]
        prompts = pad_left(encoded).to(self.state.device)
        action, log_prob = self.policy.generate(
            prompts, self.steps, None if self.greedy else self.generator
        )
        valid, finished = action != PADDING, self.policy.is_end(action).any(1, keepdim=True)
        responses = list(map(self.policy.decode, encoded, action.tolist()))
        score = self._score([self.prompts[index] for index in chosen], responses, finished)

        step, length = torch.arange(self.steps, device=valid.device), valid.sum(1, keepdim=True)
        last, over = step == length - 1, step >= length - 1
        reward = torch.where(last, log_prob.new_tensor(score)[:, None], 0)
        rollout = {
            "observation": fold(prompts, self.steps),
            "action": action,
            "old_log_prob": log_prob,
            "reward": reward,
            # A response cut at the limit is scored as it stands, so it has no future either.
            "terminated": over,
            "done": over.clone(),
            "is_init": (step == 0).expand_as(valid).clone(),
            "valid": valid,
            "episode_return": reward.clone(),
            "episode_length": torch.where(last, length, 0),
            "info": {"finished": (last & finished).float()},
        }
        return TensorDict(rollout, batch_size=valid.shape)

    def _score(self, prompts: list[Prompt], responses: list[str], finished: Any) -> list[float]:
        given = list(self.reward(prompts, responses))
        if len(given) != len(prompts):
            raise ContractError(f"the reward gave {len(given)} scores for {len(prompts)} responses")
        self.samples = []
        for prompt, response, value, ended in zip(prompts, responses, given, finished, strict=True):
            if not (hasattr(value, "__float__") and math.isfinite(value)):
                raise ContractError(
                    f"the reward must be a finite number, and was {value!r:.80} for the response "
                    f"{response!r:.200} to {prompt.place}"
                )
            score = float(value) - (0 if ended else self.unfinished_penalty)
            self.samples.append({"prompt": prompt.text, "response": response, "reward": score})
        return [sample["reward"] for sample in self.samples]

    def _next_prompt(self) -> int:
        passes, at = divmod(self.drawn, len(self.prompts))
        if at == 0 or not self.order:
            shuffling = torch.Generator().manual_seed(self.order_seed + 1_000_003 * passes)
            self.order = torch.randperm(len(self.prompts), generator=shuffling).tolist()
        self.drawn += 1
        return self.order[at]

    def restart(self, seed: int) -> None:
        self.order_seed, self.drawn = seed + 1, 0  # not the seed that tokens are drawn with
        self.order = []

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        state.update(order_seed=self.order_seed, drawn=self.drawn, prompts=self._fingerprint)
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["prompts"] != self._fingerprint:
            raise CannotSnapshot("the prompts have changed")
        self.order_seed, self.drawn, self.order = state_dict["order_seed"], state_dict["drawn"], []

    @cached_property
    def _fingerprint(self) -> int:
        return zlib.crc32(repr(self.encoded).encode())

    def shutdown(self, *_: Any, **__: Any) -> None:
        self.samples = []
