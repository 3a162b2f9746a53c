"""The TorchRL collectors' common ground, and the one that steps NumPy environments."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.collectors import BaseCollector

from ppo_lightning.acting import Acting
from ppo_lightning.batch import pack
from ppo_lightning.errors import SimulatorError
from ppo_lightning.rollouts import snapshots
from ppo_lightning.rollouts.environments import (
    CannotSnapshot,
    Ending,
    Environments,
    PartlyRestored,
    Reachable,
)
from ppo_lightning.rollouts.precision import Autocast, AutocastAgent
from ppo_lightning.rollouts.signals import Signals
from ppo_lightning.rollouts.snapshots import trial
from ppo_lightning.spaces import Arrays, Entry, Spaces
from ppo_lightning.spaces.reading import as_array, outside_choices


class RolloutCollector(Reachable, BaseCollector):
    """Yields ``[B, T]`` batches without end, each from the agent's weights of that moment.

    ``load_state_dict`` raises ``CannotSnapshot`` if it had to restart the episodes.
    """

    total_frames = -1

    def __init__(self, agent: Acting, num_envs: int, steps: int, greedy: bool = False) -> None:
        super().__init__()
        self.agent = agent
        self.num_envs = num_envs
        self.steps = steps
        self.frames_per_batch = self.requested_frames_per_batch = num_envs * steps
        self.state = agent.initial_state(num_envs)
        self.generator = torch.Generator(self.state.device)
        self.greedy = greedy
        self.steps_taken = 0
        self.signals = Signals()
        #: ``agent`` acts under it. A collector that runs a network in another way enters it itself.
        self.autocast = Autocast(self.state.device.type)

    @abstractmethod
    def rollout(self) -> TensorDict: ...

    @abstractmethod
    def restart(self, seed: int) -> None:
        """Start a new episode in every environment."""

    def act_under(self, autocast: Autocast) -> None:
        self.autocast = autocast
        if autocast.dtype is not None:
            self.agent = AutocastAgent(self.agent, autocast)

    def iterator(self) -> Iterator[TensorDict]:
        # Inside an outer context, torch keeps its casts of the weights from step to step.
        full_precision = Autocast(self.autocast.device)
        while True:
            with torch.no_grad(), full_precision.entered(), self._announced(self.steps):
                batch = self.rollout()
                if self.signals.names:
                    self._add_signals(batch)
            self.steps_taken += self.steps
            yield batch

    def _announced(self, steps: int) -> AbstractContextManager[None]:
        if not hasattr(self.agent, "in_rollout"):
            return nullcontext()
        return self.agent.in_rollout(self.num_envs, steps, None if self.greedy else self.generator)

    def _add_signals(self, batch: TensorDict) -> None:
        self.signals.add_totals(batch)
        for name in self.signals.names:
            if not batch["info", name].sum().isfinite():
                self.require_finite(f"info/{name}", as_array(batch["info", name]))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        self.signals.totals = None
        self.generator.manual_seed(seed)
        self.restart(seed)
        return seed + self.num_envs - 1

    def state_dict(self) -> OrderedDict[str, Any]:
        state = OrderedDict(generator=self.generator.get_state(), steps_taken=self.steps_taken)
        return state | ({"signals": self.signals.state_dict()} if self.signals.names else {})

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        self.generator.set_state(state_dict["generator"])
        self.steps_taken = state_dict["steps_taken"]

    def require_finite(self, key: str, values: np.ndarray) -> None:
        """Refuse NaN and infinity in ``[B, T, ...]``, naming the earliest."""
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            step, env, *rest = np.argwhere(~np.isfinite(values.swapaxes(0, 1)))[0]
            raise SimulatorError(
                f"environment {env} gave {values[(env, step, *rest)]} in '{key}' at its step "
                f"{self.steps_taken + step}. Training stopped before any update on it; make the "
                "environment give finite numbers, or end the episode first"
            )

    def require_in_space(
        self, key: str, entry: Entry, values: np.ndarray, terminal: np.ndarray | None = None
    ) -> None:
        """Also refuse a choice that the space lacks, unless nothing is learned from it."""
        if not entry.categorical:
            self.require_finite(key, values)
            return
        outside = outside_choices(entry, values)
        if terminal is not None:
            outside[terminal] = False
        for step, env, *rest in np.argwhere(outside.swapaxes(0, 1))[:1]:
            raise SimulatorError(
                f"environment {env} gave {values[(env, step, *rest)]} in '{key}' at its step "
                f"{self.steps_taken + step}, outside its space ({entry}); declare a wider one"
            )

    def require_choices(self, spaces: Spaces, masks: np.ndarray, step: int) -> None:
        for env in spaces.empty_action_choices(masks):
            raise SimulatorError(
                f"environment {env} masked every action at its step {self.steps_taken + step}; "
                "an episode that has not ended needs one allowed action"
            )


class ArrayCollector(RolloutCollector):
    """Writes steps into arrays, and builds one ``TensorDict`` per rollout rather than per step."""

    def __init__(self, envs: Environments, agent: Acting, steps: int, greedy: bool = False) -> None:
        super().__init__(agent, envs.num_envs, steps, greedy)
        self.envs = envs
        self.is_init = np.ones(self.num_envs, bool)
        #: For each ``info`` key, its latest value in each episode; NaN before the first.
        self.info = {key: np.full(self.num_envs, np.nan, np.float32) for key in envs.info_keys}
        self.trial_record: dict[str, Any] | None = None
        #: Whether the next rollout records a trial, with which a resume tests the snapshots.
        self.needs_trial = False

    def restart(self, seed: int) -> None:
        self.envs.reset(seed)
        self.is_init = np.ones(self.num_envs, bool)
        for latest in self.info.values():
            latest[:] = np.nan

    def rollout(self) -> TensorDict:
        envs, shape = self.envs, (self.num_envs, self.steps)
        actor = self.agent.actor(self.steps, self.state, None if self.greedy else self.generator)
        observations = {name: self._per_step(value) for name, value in envs.observation.items()}
        copies = [(observations[name], value) for name, value in envs.observation.items()]
        masks = None if envs.mask is None else self._per_step(envs.mask)
        rewards, infos = (
            np.zeros(shape, np.float32),
            {key: self._per_step(v) for key, v in self.info.items()},
        )
        is_init = np.zeros((self.steps + 1, self.num_envs), bool)
        is_init[0] = self.is_init
        dtypes = [(entry.name, entry.dtype) for entry in envs.spaces.action]
        endings: list[tuple[int, Ending]] = []
        tried = trial.Trial(envs, self.steps) if self.needs_trial else None

        try:
            for step in range(self.steps):
                for stored, current in copies:
                    stored[:, step] = current
                if masks is not None:
                    masks[:, step] = envs.mask
                    self.require_choices(envs.spaces, masks[:, step], step)
                actions = actor(envs.observation, envs.mask, is_init[step])
                for name, dtype in dtypes:
                    actions[name] = actions[name].astype(dtype, copy=False)
                ended = (tried if tried and step >= tried.first_step else envs).step(actions)
                rewards[:, step] = envs.reward
                if infos:
                    self._store_info(infos, step, ended)
                for ending in ended:
                    is_init[step + 1, ending.env] = True
                    endings.append((step, ending))
        finally:
            # Also after a failure: an earlier NaN is the likelier cause, by way of a NaN action.
            for entry in envs.spaces.observation:
                taken = observations[entry.name][:, : step + 1]
                self.require_in_space(entry_key("observation", entry.name), entry, taken)
            self.require_finite("reward", rewards)

        if tried:
            self.trial_record, self.needs_trial = tried.record(), False
        batch, self.state = actor.finish()
        self.is_init = is_init[-1]
        arrays = {"reward": rewards, "is_init": is_init[:-1].T.copy(), "done": is_init[1:].T.copy()}
        arrays.update(self._episode_ends(endings))
        if masks is not None:
            arrays["action_mask"] = masks
        batch.update(self._tensors(arrays))
        batch["observation"] = pack(self._tensors(observations), "observation", shape)
        following = self._next_observations(observations, endings)
        batch["next_observation"] = pack(self._tensors(following), "observation", shape)
        if infos:
            batch["info"] = TensorDict(self._tensors(infos), shape)
        return batch

    def _per_step(self, value: np.ndarray) -> np.ndarray:
        return np.zeros((self.num_envs, self.steps, *value.shape[1:]), value.dtype)

    def _tensors(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(value).to(self.state.device) for key, value in arrays.items()}

    def _episode_ends(self, endings: list[tuple[int, Ending]]) -> Arrays:
        shape = (self.num_envs, self.steps)
        terminated = np.zeros(shape, bool)
        returns, lengths = np.zeros(shape, np.float32), np.zeros(shape, np.int64)
        for step, ending in endings:
            terminated[ending.env, step] = ending.terminated
            if ending.score is not None:
                returns[ending.env, step], lengths[ending.env, step] = ending.score
        return {"terminated": terminated, "episode_return": returns, "episode_length": lengths}

    def _next_observations(self, observations: Arrays, endings: list[tuple[int, Ending]]) -> Arrays:
        following = {}
        ignored = np.zeros((self.num_envs, self.steps), bool)
        for step, ending in endings:
            ignored[ending.env, step] = ending.terminated
        for entry in self.envs.spaces.observation:
            current = self.envs.observation[entry.name]
            values = following[entry.name] = self._per_step(current)
            # Images are kept only where a value is bootstrapped; untouched zeros take no memory.
            if not entry.is_image:
                values[:, :-1] = observations[entry.name][:, 1:]
            values[:, -1] = current
            for step, ending in endings:
                values[ending.env, step] = ending.observation[entry.name]
            self.require_in_space(entry_key("next_observation", entry.name), entry, values, ignored)
        return following

    def _store_info(self, infos: Arrays, step: int, ended: list[Ending]) -> None:
        for name in self.signals.names:
            self.info[name][:] = 0
        for env, reported in enumerate(self.envs.info):
            for key, value in reported.items():
                try:
                    if key in self.signals:
                        value = self.signals.read(key, value)
                    elif np.ndim(value) and self.info[key].ndim == 1:  # its shape is known only now
                        self.info[key] = np.full((self.num_envs, *value.shape), np.nan, np.float32)
                        infos[key] = self._per_step(self.info[key]) + np.float32("nan")
                    self.info[key][env] = value
                except (TypeError, ValueError) as error:
                    raise SimulatorError(
                        f"info['{key}'] must be numbers of one shape, not {value}; convert it, or "
                        "leave it out of info_keys"
                    ) from error
        for key, latest in self.info.items():
            infos[key][:, step] = latest
            latest[[ending.env for ending in ended if ending.score]] = np.nan

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return self.envs.call(name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        self.envs.set_attr(name, values)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        try:
            state["simulators"] = snapshots.save(self.envs)
        except CannotSnapshot as reason:
            state["unsaved_because"] = str(reason)
        if self.trial_record is not None:
            state["trial"] = snapshots.as_tensors(self.trial_record)
        state["memory"] = self.state.cpu()
        state["is_init"] = torch.tensor(self.is_init)
        state["info"] = {key: torch.tensor(latest) for key, latest in self.info.items()}
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "simulators" not in state_dict:
            raise CannotSnapshot(state_dict.get("unsaved_because", "another back end saved them"))
        self.trial_record, flaw = snapshots.restore(
            self.envs, state_dict["simulators"], state_dict.get("trial")
        )
        self.needs_trial = self.needs_trial and self.trial_record is None
        self.state = state_dict["memory"].to(self.state.device)
        self.is_init = state_dict["is_init"].numpy()
        self.signals.load_state_dict(state_dict.get("signals"))
        self.info.update(
            {key: v.numpy() for key, v in state_dict["info"].items() if key in self.info}
        )
        if flaw:
            raise PartlyRestored(flaw)

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        self.envs.close()


def entry_key(role: str, name: str) -> str:
    return role if name == "observation" else f"{role}/{name}"
