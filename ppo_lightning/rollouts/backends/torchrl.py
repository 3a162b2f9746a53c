"""Any TorchRL environment, through TorchRL's own collector."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl import data
from torchrl.collectors import Collector
from torchrl.envs import InitTracker, SerialEnv, TransformedEnv

from ppo_lightning.acting import Acting
from ppo_lightning.batch import pack
from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.backends.torchrl_specs import make_torchrl_env
from ppo_lightning.rollouts.collector import RolloutCollector
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.reading import as_array, as_stored, warn_of_rounding

# Under a name of its own, in case the environment tracks "is_init" already.
IS_INIT = "episode_start"


class TorchRLCollector(RolloutCollector):
    """Flattens the stock collector's nested ``next`` layout into this library's batch.

    A batched environment is used as it is, on its own device; ``num_envs=None`` accepts any size.
    """

    def __init__(
        self,
        make: EnvMaker,
        spaces: Spaces,
        agent: Acting,
        num_envs: int | None,
        steps: int,
        info_keys: Sequence[str] = (),
        greedy: bool = False,
    ) -> None:
        env = make_torchrl_env(make)
        if not env.batch_size:
            env.close(raise_if_closed=False)
            env = SerialEnv(num_envs or 1, partial(make_torchrl_env, make))
        elif num_envs not in (None, env.batch_size[0]):
            raise SettingError(
                f"'{make.name}' is a batch of {env.batch_size[0]}; set num_envs to that"
            )
        super().__init__(agent, env.batch_size[0], steps, greedy)
        self.env = TransformedEnv(env, InitTracker(IS_INIT), auto_unwrap=False)
        self.spaces, self.info_keys = spaces, list(info_keys)
        self.stock: Collector | None = None

    def restart(self, seed: int) -> None:
        self.env.set_seed(seed)
        self.records: list[dict[str, Any]] = []
        self.returns = torch.zeros(self.num_envs, device=self.state.device)
        self.lengths = torch.zeros(self.num_envs, dtype=torch.long, device=self.state.device)
        self.stock = Collector(
            self.env,
            self._act,
            frames_per_batch=self.frames_per_batch,
            trust_policy=True,
            track_traj_ids=False,
            use_buffers=False,
        )

    def _act(self, step: TensorDict) -> TensorDict:
        device = self.state.device
        mask = (
            step[MASK].reshape(self.num_envs, -1).to(device, torch.bool)
            if self.spaces.mask_source
            else None
        )
        if mask is not None:
            self.require_choices(self.spaces, mask.cpu().numpy(), len(self.records))
        generator = None if self.greedy else self.generator
        state = torch.where(
            step[IS_INIT].to(device), self.agent.initial_state(self.num_envs), self.state
        )
        decision = self.agent.act(self._observation(step), mask, state, generator)
        self.state = decision.state
        self.records.append(
            decision.record if mask is None else {**decision.record, MASK: mask.clone()}
        )
        for entry in self.spaces.action:
            key = entry.path or "action"
            spec, action = self.env.full_action_spec[key], decision.action[entry.name]
            if isinstance(spec, data.OneHot):
                action = torch.nn.functional.one_hot(action, spec.n)
            step[key] = action.reshape(spec.shape).to(spec.device or "cpu").to(spec.dtype)
        return step

    def _observation(self, steps: TensorDict) -> dict[str, Tensor]:
        return {entry.name: self._entry(steps, entry) for entry in self.spaces.observation}

    def _entry(self, steps: TensorDict, entry: Entry) -> Tensor:
        key = entry.path or "observation"
        value = steps[key]
        if isinstance(self.env.full_observation_spec[key], data.OneHot):
            value = value.long().argmax(-1)
        value = value.reshape(steps.batch_size + entry.shape)
        if value.dtype == torch.float64 and not (self.steps_taken or self.records):
            warn_of_rounding(entry, as_array(value))
        return as_stored(entry, value).to(self.state.device)

    def rollout(self) -> TensorDict:
        assert self.stock is not None
        self.records = []
        steps = next(iter(self.stock))
        device = self.state.device
        shape, after = steps.batch_size, steps["next"]
        batch = TensorDict(
            {
                key: torch.stack([record[key] for record in self.records], 1)
                for key in self.records[0]
            },
            shape,
        )
        reward = batch["reward"] = after["reward"].reshape(shape).float().to(device)
        done = batch["done"] = after["done"].reshape(shape).to(device)
        batch["terminated"] = after["terminated"].reshape(shape).to(device)
        batch["is_init"] = steps[IS_INIT].reshape(shape).to(done.device)
        for key, source in (("observation", steps), ("next_observation", after)):
            entries = self._observation(source)
            batch[key] = pack(entries, "observation", shape)
            terminal = batch["terminated"].cpu().numpy() if source is after else None
            for entry in self.spaces.observation:
                values = entries[entry.name]
                if entry.categorical or not values.isfinite().all():
                    self.require_in_space(f"{key}/{entry.name}", entry, as_array(values), terminal)
        self.require_finite("reward", reward.cpu().numpy())
        if self.info_keys:
            found = {
                key: after[key].float().squeeze(-1).to(device)
                for key in self.info_keys
                if key in after.keys()
            }
            batch["info"] = TensorDict(found, shape)
        batch["episode_return"], batch["episode_length"] = self._score(reward, done)
        return batch

    def _score(self, reward: Tensor, done: Tensor) -> tuple[Tensor, Tensor]:
        returns, lengths = [], []
        for earned, ended in zip(reward.unbind(1), done.unbind(1), strict=True):
            total, length = self.returns + earned, self.lengths + 1
            returns.append(torch.where(ended, total, 0))
            lengths.append(torch.where(ended, length, 0))
            self.returns, self.lengths = torch.where(ended, 0, total), torch.where(ended, 0, length)
        return torch.stack(returns, 1), torch.stack(lengths, 1)

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        raise CannotSnapshot("TorchRL environments have no snapshot")

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        if self.stock is not None:
            self.stock.shutdown()
            self.stock = None
