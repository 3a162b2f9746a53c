"""A trained agent as a ``TensorDictModule``, for TorchRL's environments and collectors."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import OneHot
from torchrl.envs import EnvBase, ExplorationType, exploration_type

from ppo_lightning.agents import Agent
from ppo_lightning.errors import SettingError
from ppo_lightning.interop.torchrl_agent import torchrl_key
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.tensors import as_stored

STATE, IS_INIT = "recurrent_state", "is_init"


def as_tensordict_module(agent: Agent, spaces: Spaces, env: EnvBase) -> TensorDictModule:
    spaces.require_fixed_sizes("A TorchRL module", "use predict_batch, or export the policy")
    acts = Acts(agent, spaces, env)
    return TensorDictModule(acts, in_keys=acts.in_keys, out_keys=acts.out_keys)


class Acts(nn.Module):
    """Takes and gives tensors as the environment's specs have them, with any batch dimensions."""

    def __init__(self, agent: Agent, spaces: Spaces, env: EnvBase) -> None:
        super().__init__()
        self.agent = agent
        read = [entry for entry in spaces.observation if entry.name in agent.policy_inputs(spaces)]
        self.observed = _with_specs(read, env.full_observation_spec_unbatched)
        self.acted = _with_specs(spaces.action, env.full_action_spec_unbatched)
        self.in_keys: list[Any] = [torchrl_key(entry) for entry in read]
        self.out_keys: list[Any] = [torchrl_key(entry) for entry in spaces.action]
        self.masked = spaces.mask_source is not None
        self.recurrent = bool(agent.initial_state(1).numel())
        if self.masked:
            _require(env, MASK, "was trained with action masks", "put it in the observation")
            self.in_keys.append(MASK)
        if self.recurrent:
            _require(env, IS_INIT, "has memory", "use env.append_transform(InitTracker())")
            self.in_keys += [IS_INIT, STATE]
            # Not under "next": TorchRL carries on from there only what the specs declare.
            self.out_keys.append(STATE)

    def forward(self, *values: Any) -> tuple[Tensor, ...]:
        given = dict(zip(self.in_keys, values, strict=True))
        lead = values[0].shape[: values[0].ndim - self.observed[0][1].ndim]
        state = self.agent.initial_state(lead.numel())
        observation = {
            entry.name: _from_spec(given[torchrl_key(entry)], spec, entry).to(state.device)
            for entry, spec in self.observed
        }
        mask = None
        if self.masked:
            mask = given[MASK].reshape(len(state), -1).to(state.device, torch.bool)
        if self.recurrent and given[STATE] is not None:
            starts = given[IS_INIT].reshape(-1, 1).to(state.device)
            state = torch.where(starts, state, given[STATE].reshape(state.shape).to(state.device))

        sampling = exploration_type() is ExplorationType.RANDOM
        generator = torch.default_generator if sampling else None
        decision = self.agent.act(observation, mask, state, generator)
        outputs = [_to_spec(decision.action[entry.name], spec, lead) for entry, spec in self.acted]
        if self.recurrent:
            outputs.append(decision.state.reshape(*lead, -1))
        return tuple(outputs)


def _with_specs(entries: Sequence[Entry], specs: Any) -> list[tuple[Entry, Any]]:
    pairs = [(entry, specs.get(torchrl_key(entry), None)) for entry in entries]
    for entry, spec in pairs:
        if spec is None or _by_index(spec).shape.numel() != entry.size:
            shapes = {key: list(each.shape) for key, each in specs.items(True, True)}
            raise SettingError(
                f"the policy needs ({entry}), and the environment has {shapes}; "
                "give to_torchrl the one that it was trained on"
            )
    return pairs


def _require(env: EnvBase, key: str, why: str, remedy: str) -> None:
    if key not in env.full_observation_spec.keys():
        raise SettingError(f"the policy {why}, and the environment gives no '{key}'; {remedy}")


def _by_index(spec: Any) -> Any:
    return spec.to_categorical_spec() if isinstance(spec, OneHot) else spec


def _from_spec(value: Tensor, spec: Any, entry: Entry) -> Tensor:
    if isinstance(spec, OneHot):
        value = spec.to_categorical(value, safe=False)
    return as_stored(entry, value.reshape(-1, *entry.shape))


def _to_spec(action: Tensor, spec: Any, lead: torch.Size) -> Tensor:
    action = action.reshape(lead + _by_index(spec).shape)
    if isinstance(spec, OneHot):
        action = _by_index(spec).to_one_hot(action, safe=False)
    return action.to(spec.device, spec.dtype)
