"""The built-in agent: how it acts, annotates and scores. ``networks.py`` builds its layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.acting import Actor, Decision
from ppo_lightning.agents import numpy_actor
from ppo_lightning.agents.action_heads import ActionHeads
from ppo_lightning.agents.networks import ActorCriticNetworks
from ppo_lightning.agents.passes import Pass, in_micro_batches, micro_batch_size
from ppo_lightning.agents.value_heads import ValueHead, is_unclipped
from ppo_lightning.batch import pack, unpack, valid_rows, valid_steps
from ppo_lightning.objectives import Objective
from ppo_lightning.runtime import private, processes


class ActorCritic(ActorCriticNetworks):
    """An actor and a critic for any spaces, with masks and memory as options.

    Scoring also leaves ``features``, the actor's last hidden layer, for an auxiliary head, and
    ``critic_features``, the critic's.
    """

    _value_may_jump = False

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        observation = self.normalize(observation)
        sets = self.actor_tower.encode_sets(observation)
        features, after = self.actor_tower(observation | sets, state)
        outputs = self.actor_output(features)
        distribution, kept, sent = self.heads.draw(outputs, mask, features, sets, generator)
        record = {"action": pack(kept, "action", state.shape[:1]), "old_distribution": distribution}
        if self.memory:
            record["actor_state"] = state
        elif self.critic_output is not None and self.critic_tower is None:
            # The critic is only this layer, and the features cost far more.
            record["old_value"] = self._read_value(features)
        return Decision(sent, record, after)

    def annotate(self, batch: TensorDict) -> TensorDict:
        lacks_values = self.critic_output is not None and "old_value" not in batch.keys()
        if lacks_values and self._values_all_at_once(batch):
            return batch.update(self._passes.call(_annotations, self, batch))
        batch["old_log_prob"] = _old_log_prob(self, batch)
        if self.critic_output is None:
            return batch
        if self.memory and not self.shares_features:
            self._add_critic_state(batch)
        batch["old_value"], batch["next_value"] = self._values(batch, batch.get("old_value", None))
        return batch

    def score(self, batch: TensorDict) -> TensorDict:
        observation = self.normalize(unpack(batch["observation"], "observation"))
        sets = self.actor_tower.encode_sets(observation)
        features, _ = self.actor_tower(observation | sets, *self._start(batch, "actor_state"))
        outputs, mask = self.actor_output(features), batch.get("action_mask", None)
        action, old = unpack(batch["action"], "action"), batch["old_distribution"]
        scored = self.heads.score(outputs, mask, features, sets, action, old)
        batch["features"] = features
        batch["distribution"], batch["log_prob"], batch["entropy"], batch["kl"] = scored
        if self.critic_output is not None and "old_value" in batch.keys():
            start = self._start(batch, "critic_state")
            read, _ = self._critic_features(observation, *start, actor_features=features)
            batch["critic_features"], batch["value"] = read, self._read_value(read)
            if isinstance(self.critic_output, ValueHead) and "value_target" in batch.keys():
                batch["value_error"] = self.critic_output.error(read, batch["value_target"])
        return batch

    def score_policy(self, batch: TensorDict) -> TensorDict:
        unchanged = type(self).score is ActorCritic.score
        return self.score(batch.exclude("old_value") if unchanged else batch)

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        return self._values(batch, None)

    def features_for_values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        return self._values(batch, None, as_features=True)

    def _values(
        self, batch: TensorDict, value: Tensor | None, as_features: bool = False
    ) -> tuple[Tensor, Tensor]:
        of_steps = type(self)._step_features if as_features else type(self)._step_value
        observation = unpack(batch["observation"], "observation")
        if value is None and self._values_all_at_once(batch):
            return self._passes.call(_all_values, self, of_steps, batch)
        size = self._micro_batch_size()
        # Elsewhere the next observation is the next step's, whose value is known already.
        cut = _is_cut(batch).nonzero(as_tuple=True)
        ends = TensorDict({"observation": batch["next_observation"][cut]}, cut[0].shape)
        if self.memory:
            start = self._start(batch, "actor_state" if self.shares_features else "critic_state")
            value, after = self._critic_features(self.normalize(observation), *start)
            value = value if as_features else self._read_value(value)
            ends["state"] = after[cut]
        elif value is None:
            steps = batch.select("observation").reshape(-1)
            value = self._passes.run(of_steps, self, steps, size).unflatten(0, batch.batch_size)
        next_value = value.roll(-1, 1)
        next_value[cut] = in_micro_batches(partial(of_steps, self), ends, size)
        return value, next_value

    def _values_all_at_once(self, batch: TensorDict) -> bool:
        steps, most = 2 * batch.numel(), self._micro_batch_size()
        return not self.memory and self._passes.takes_at_once(steps, most)

    def _micro_batch_size(self) -> int:
        assert self.built_for is not None
        return micro_batch_size(self.built_for[0].observation)

    def serve(self, readers: Sequence[object]) -> None:
        named = {each.metric_prefix: each for each in readers if isinstance(each, Objective)}
        self._value_may_jump = is_unclipped(named.get("value_loss"))

    def before_update(self, batch: TensorDict) -> None:
        if isinstance(self.critic_output, ValueHead):
            self.critic_output.follow(batch, self._value_may_jump)

    @contextmanager
    def in_rollout(
        self, num_envs: int, steps: int, generator: torch.Generator | None
    ) -> Iterator[None]:
        for head in self.heads.heads:
            head.before_rollout(num_envs, steps, generator)
        try:
            yield
        finally:
            for head in self.heads.heads:
                head.after_rollout()

    def as_sample(self, action: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.heads.from_environment(action)

    def after_update(self, batch: TensorDict) -> None:
        if self.freeze_normalizer:
            return
        self._move_batch_norms(batch)
        observation = unpack(batch["observation"], "observation")
        for name, normalizer in zip(self.names, self.normalizers, strict=True):
            if normalizer.has_statistics:
                normalizer.update(valid_rows(observation[name], batch))

    def normalize(self, observation: dict[str, Tensor]) -> dict[str, Tensor]:
        pairs = zip(self.names, self.normalizers, strict=True)
        return {
            name: normalizer(observation[name]) for name, normalizer in pairs if name in observation
        }

    def initial_state(self, num_envs: int) -> Tensor:
        return self.actor_output.weight.new_zeros(num_envs, self.actor_tower.state_size)

    def actor(self, steps: int, state: Tensor, generator: torch.Generator | None) -> Actor:
        if layers := self._plain_mlp():
            tower, head = self.actor_tower, self.heads.heads[0]
            normalizers = dict(zip(self.names, self.normalizers, strict=True))
            pairs = zip(tower.names, tower.encoders, strict=True)
            inputs = {name: (normalizers[name], encoder) for name, encoder in pairs}
            if numpy_actor.supports(inputs, layers, head):
                return numpy_actor.NumpyActor(inputs, layers, head, steps, state, generator)
        return super().actor(steps, state, generator)

    def _plain_mlp(self) -> list[nn.Module]:
        """The actor's layers, if nothing but they stands between the encoders and one head."""
        tower, weight = self.actor_tower, self.actor_output.weight
        plain = (
            type(self).act is ActorCritic.act
            and type(self).normalize is ActorCritic.normalize
            and type(self.heads) is ActionHeads
            and len(self.heads.names) == 1
            and not (self.memory or self.masked)
            and weight.is_cpu
            and weight.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
            and not private.has_forward_hooks(self)
        )
        if plain and type(tower.body) is nn.Sequential:
            return [*tower.body, self.actor_output]
        return []

    def _start(self, batch: TensorDict, key: str) -> tuple[Tensor | None, Tensor | None]:
        """The state before each sequence's first step, and where its episodes start."""
        state = batch.get(key, None)
        return (None, None) if state is None else (state[:, 0], batch["is_init"])

    def _critic_features(
        self,
        observation: dict[str, Tensor],
        state: Tensor | None,
        is_init: Tensor | None = None,
        actor_features: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Features, and the state after each step of whichever memory the critic reads."""
        read, after = [], None
        if self.critic_tower is not None:
            features, after = self.critic_tower(observation, state, is_init)
            read.append(features)
        if self.shares_features:
            if actor_features is None:
                actor_features, after = self.actor_tower(observation, state, is_init)
            read.append(actor_features)
        return read[0] if len(read) == 1 else torch.cat(read, -1), after  # type: ignore[return-value]

    def _read_value(self, features: Tensor) -> Tensor:
        assert self.critic_output is not None
        value = self.critic_output(features).float()
        return value if isinstance(self.critic_output, ValueHead) else value.squeeze(-1)

    def _step_value(self, steps: TensorDict) -> Tensor:
        return self._read_value(self._step_features(steps))

    def _step_features(self, steps: TensorDict) -> Tensor:
        observation = self.normalize(unpack(steps["observation"], "observation"))
        return self._critic_features(observation, steps.get("state", None))[0]

    def _add_critic_state(self, batch: TensorDict) -> None:
        """Only the actor runs while acting, so the critic's memory catches up here."""
        assert self.critic_tower is not None
        zeros = batch["reward"].new_zeros(len(batch), self.critic_tower.state_size)
        start = self.local_state.get("critic_state", zeros).to(zeros.device)
        observation = self.normalize(unpack(batch["observation"], "observation"))
        _, after = self.critic_tower(observation, start, batch["is_init"])
        batch["critic_state"] = torch.cat([start[:, None], after[:, :-1]], 1)
        # The next rollout goes on from the row's last real step, whatever padding follows it.
        valid = valid_steps(batch)
        steps = valid.shape[1] - (~valid).flip(1).cumprod(1).sum(1)
        states = torch.cat([start[:, None], after], 1)
        self.local_state["critic_state"] = states[
            torch.arange(len(steps), device=steps.device), steps
        ]

    def _move_batch_norms(self, batch: TensorDict) -> None:
        norms = [m for m in private.modules_in(self) if isinstance(m, private.BatchNorm)]
        if not norms:
            return
        for norm in norms:
            norm.train()
        self.score(batch.copy())
        for norm in norms:
            norm.eval()
            for statistic in norm.buffers():
                if statistic.is_floating_point():
                    processes.average_(statistic)


def _old_log_prob(agent: ActorCritic, batch: TensorDict) -> Tensor:
    return agent.heads.log_prob(batch["old_distribution"], unpack(batch["action"], "action"))


def _annotations(agent: ActorCritic, batch: TensorDict) -> dict[str, Tensor]:
    log_prob = _old_log_prob(agent, batch)
    value, next_value = _all_values(agent, type(agent)._step_value, batch)
    return {"old_log_prob": log_prob, "old_value": value, "next_value": next_value}


def _is_cut(batch: TensorDict) -> Tensor:
    is_cut = batch["done"].clone()
    is_cut[:, -1] = True
    return is_cut


def _all_values(agent: ActorCritic, of_steps: Pass, batch: TensorDict) -> tuple[Tensor, Tensor]:
    """In a graph, valuing each next observation costs less than finding those that need it."""
    both = torch.stack([batch["observation"], batch["next_observation"]])
    steps = TensorDict({"observation": both}, [2, *batch.batch_size])
    value, at_cuts = of_steps(agent, steps.reshape(-1)).unflatten(0, steps.batch_size)
    is_cut = _is_cut(batch).reshape(*batch.batch_size, *[1] * (value.ndim - 2))
    return value, torch.where(is_cut, at_cuts, value.roll(-1, 1))
