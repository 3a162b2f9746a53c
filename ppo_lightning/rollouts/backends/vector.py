"""Gymnasium's vector environments, and simulators that look like them, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.backends import attributes
from ppo_lightning.rollouts.backends import vector_groups as groups
from ppo_lightning.rollouts.backends import vector_making as making
from ppo_lightning.rollouts.backends.vector_adapters import (
    find,
    is_isaac_lab,
    is_lab,
    layer_with,
    setting,
    wrappers_of,
)
from ppo_lightning.rollouts.backends.vector_checks import (
    FinalObservations,
    InfoTypes,
    ModeGuess,
    Report,
)
from ppo_lightning.rollouts.backends.vector_snapshots import VectorSnapshots
from ppo_lightning.rollouts.environments import (
    BatchedEnvironments,
    CannotSnapshot,
    no_attribute,
    not_evaluable,
    one_each,
    require_another,
)
from ppo_lightning.rollouts.making import EnvMaker, first_step
from ppo_lightning.spaces import MASK, Spaces, tensors
from ppo_lightning.spaces.reading import reader
from ppo_lightning.spaces.tensors import Tensors, choose, each

FINAL_KEYS = ("final_obs", "final_observation")
Info = Mapping[str, Any]
#: The attributes that change as it steps, and those that hold a check which does.
STATE = ("observation", "mask", "mode", "padding", "without_final")
CHECKS = ("guess", "finals", "types")


class Vector(BatchedEnvironments):
    """With next-step resets, the step after an ending only resets. It is padding, and not valid.

    Args:
        report: Is told of each flaw that would spoil training. Evaluation needs none.
    """

    def __init__(
        self,
        env: Any,
        spaces: Spaces,
        info_keys: Sequence[str] = (),
        owned: bool = True,
        report: Report = lambda flaw: None,
    ) -> None:
        super().__init__(spaces, find(env, "num_envs"), info_keys)
        self.env, self.owned, self.report = env, owned, report
        self.mode = making.autoreset_mode(env)
        self.keeper = layer_with(env, "take_raw_reward")
        self.readers = {entry.name: reader(entry) for entry in spaces.observation}
        #: Innermost first. They know nothing of the final observations in ``info``.
        self.observers = [
            w for w in wrappers_of(env)[::-1] if isinstance(w, gym.ObservationWrapper)
        ]
        group, self.lossless = env.unwrapped, []
        if isinstance(group, SyncVectorEnv) and (info_keys or self.mode is AutoresetMode.SAME_STEP):
            self.lossless = [groups.Lossless(own, info_keys) for own in group.envs]
        self.guess: ModeGuess | None = None
        self.types = InfoTypes(info_keys if isinstance(group, AsyncVectorEnv) else (), report)
        self.saver: VectorSnapshots | None = None

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        env = making.sized_vector(make)
        if not making.is_vector(make.env_id):
            make.spare.append(env)  # some simulators cannot be opened twice
        make.flaws.extend(making.flaws(env))
        return making.spaces_of(env, drop, use_masks)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "Vector":
        owned = not making.is_vector(make.env_id)
        envs = cls(making.sized_vector(make), spaces, info_keys, owned, make.report_flaw)
        if not is_lab(envs.env.unwrapped):
            envs.saver = VectorSnapshots(envs.env, make)
        return envs

    @classmethod
    def open_for_evaluation(cls, make: EnvMaker, spaces: Spaces, episodes: int) -> "Vector":
        rows = min(episodes, make.num_envs)
        env = make.spare.pop() if make.spare else making.make_vector(make, rows)
        return cls(env, spaces, owned=not making.is_vector(make.env_id))

    def require_evaluable(self, make: EnvMaker) -> None:
        if is_isaac_lab(self.env):
            raise SettingError(
                "Isaac Lab allows one simulator in a process, and evaluation would restart its "
                "training episodes; leave out eval_every, and call trainer.test after fit"
            )
        if not self.owned:
            raise not_evaluable("pass a function that makes the VectorEnv")
        own = self.env.unwrapped
        require_another(lambda: making.make_vector(make, 1), lambda env: env.unwrapped is own)

    def reset(self, seed: int) -> None:
        observation, info = first_step(self.env, seed)
        self.observation, self.mask = self._observe(observation, info)
        tensors.check_first(self.spaces, observation, self._given_mask(observation, info))
        self.takes_tensors = torch.is_tensor(self.spaces.observation[0].pick(observation))
        device = next(iter(self.observation.values())).device
        self.padding = torch.zeros(self.num_envs, dtype=torch.bool, device=device)
        self.without_final = self.padding.clone()
        suspect = [] if self.lossless else list(self.readers)
        self.finals = FinalObservations(suspect, self.takes_tensors, self.report)
        if self.mode is None:
            self.guess = ModeGuess(self.takes_tensors, self.report)
        for key in find(self.env, "reported_at_reset", set()) & set(self.info_keys):
            self.report(
                f"SuperSuit writes the reset's info['{key}'] over that of an episode's last step; "
                "leave it out of the reset's, or use PettingZooRollouts"
            )

    def step(self, actions: Tensors) -> dict[str, Any]:
        observation, reward, terminated, truncated, info = self._send(actions)
        step: dict[str, Any] = {
            "reward": self._per_row("the reward", reward, torch.float32),
            "terminated": self._per_row("terminated", terminated, torch.bool),
        }
        done = step["done"] = step["terminated"] | self._per_row("truncated", truncated, torch.bool)
        if self.keeper is not None:
            raw = self.keeper.take_raw_reward()
            step["raw_reward"] = self._per_row("the reward", raw, torch.float32)
        if self.guess is not None and not self.guess.is_settled:
            paid = step.get("raw_reward", step["reward"])
            self.guess.follow(paid, done, has_final_observation=_final(info) is not None)
            self.mode = self.guess.mode
        self.types.follow(info)
        before = self.observation
        self.observation, self.mask = self._observe(observation, info, done)
        step["next_observation"], step["info"] = self.observation, self._reported(info)
        if self.mode is AutoresetMode.NEXT_STEP:
            self._leave_out_padding(step, before)
        elif self.mode is AutoresetMode.SAME_STEP:
            if self.takes_tensors or done.any():  # a flag on a device is never read
                self._recover_endings(step, before, info)
        elif done.any():
            self._reset_rows(done)
        if self.guess is not None and not self.takes_tensors:  # the mode may change in mid-rollout
            step.setdefault("valid", torch.ones_like(done))
        return step

    def _send(self, actions: Tensors) -> Any:
        sent = tensors.nest_actions(self.spaces, actions)
        sent = sent if self.takes_tensors else each(Tensor.numpy, sent)
        if not self.lossless:
            return self.env.step(sent)
        with setting(self.env.unwrapped, "envs", self.lossless):
            return self.env.step(sent)

    def _leave_out_padding(self, step: dict[str, Any], before: Tensors) -> None:
        valid = step["valid"] = ~self.padding
        for key in step.keys() & {"reward", "raw_reward", "terminated", "done"}:
            step[key] = step[key].masked_fill(self.padding, 0)
        step["info"] = choose(valid, step["info"], infos.blank(step["info"], self.signals))
        self.padding = step["done"]
        # The agent acts on padding too, where a final observation need not allow any action.
        if self.mask is not None:
            self.mask = self.mask | self.padding[:, None]
        self.observation = dict(self.observation)
        for name in (entry.name for entry in self.spaces.observation if entry.categorical):
            self.observation[name] = choose(self.padding, before[name], self.observation[name])

    def _recover_endings(self, step: dict[str, Any], before: Tensors, info: Info) -> None:
        """The simulator has reset already, and left the episode's end in ``info``."""
        done, final = step["done"], _final(info)
        if final is None:
            self.without_final = self.without_final | (done & ~step["terminated"])
            ended = before
        elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            ended = each(torch.clone, before)
            for row in done.nonzero().flatten().tolist():
                if final[row] is None:
                    self.without_final[row] |= ~step["terminated"][row]
                    continue
                for name, read in self.readers.items():
                    ended[name][row] = torch.as_tensor(read(final[row]))
        else:
            for wrapper in self.observers:
                final = wrapper.observation(final)
            ended = tensors.read_observation(self.spaces, final, self.num_envs)
        step["next_observation"] = choose(done, ended, self.observation)
        if "final_info" in info:
            last, now = self._reported(info["final_info"]), step["info"]
            blank = infos.blank(last | now, self.signals)
            step["info"] = choose(done, blank | last, blank | now)

    def _reset_rows(self, done: Tensor) -> None:
        rows = done.clone() if self.takes_tensors else done.numpy().copy()
        observation, mask = self._observe(*self.env.reset(options={"reset_mask": rows}))
        self.observation = choose(done, observation, self.observation)
        self.mask = None if mask is None else choose(done, mask, self.mask)

    def _observe(
        self, observation: Any, info: Info, done: Tensor | None = None
    ) -> tuple[Tensors, Tensor | None]:
        lacks_mask = self.spaces.mask_source == "info" and MASK not in info
        if lacks_mask and done is not None and self.mode != AutoresetMode.SAME_STEP and done.all():
            mask = self.mask  # a final observation needs none
        else:
            mask = self._given_mask(observation, info)
        return (
            tensors.read_observation(self.spaces, observation, self.num_envs),
            None if mask is None else tensors.read_mask(self.spaces, mask, self.num_envs),
        )

    def _given_mask(self, observation: Any, info: Info) -> Any:
        return self.spaces.given_mask(
            observation, info, lambda: making.masks_by_method(self.env, self.spaces)
        )

    def _reported(self, info: Info) -> Tensors:
        return infos.read_batched(info, self.info_keys, self.signals, self.padding)

    def _per_row(self, name: str, value: Any, dtype: torch.dtype) -> Tensor:
        return tensors.per_row(name, value, self.num_envs, dtype).to(self.padding.device)

    def check(self, steps: dict[str, Any]) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            seen, final = (
                steps[key] if isinstance(steps[key], dict) else {"observation": steps[key]}
                for key in ("observation", "next_observation")
            )
            truncated = steps["done"] & ~steps["terminated"]  # only these are bootstrapped
            self.finals.check(seen, final, self.observation, truncated, self.without_final)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        owner = self._owner(name)
        if owner is None:
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return attributes.call(owner, self.num_envs, name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        owner = self._owner(name)
        if owner is None:
            self.env.unwrapped.set_attr(name, one_each(values, self.num_envs))
        else:
            attributes.set_attr(owner, self.num_envs, name, values)

    def _owner(self, name: str) -> Any:
        """None where single environments have the attribute."""
        if groups.all_have(self.env, name):
            return None
        if (owner := layer_with(self.env, name)) is None:
            raise no_attribute(name)
        return owner

    def snapshot(self) -> list[Any]:
        own = {name: getattr(self, name) for name in STATE}
        for name in CHECKS:
            if (check := getattr(self, name)) is not None:
                own[name] = {key: value for key, value in vars(check).items() if key != "report"}
        return self._saver().snapshot(own, self.padding.device)

    def restore(self, snapshot: Any) -> None:
        own = self._saver().restore(snapshot, self.padding.device)
        vars(self).update({name: own[name] for name in STATE})
        for name in CHECKS:
            if (check := getattr(self, name)) is not None:
                vars(check).update(own.get(name, {}))
        if self.lossless:  # a copy that pickles in its own way has been replaced
            self.lossless = [groups.Lossless(e, self.info_keys) for e in self.env.unwrapped.envs]

    def _saver(self) -> VectorSnapshots:
        if self.saver is None:
            raise CannotSnapshot("Isaac Lab and mjlab keep their state outside Python")
        return self.saver

    def close(self) -> None:
        if self.owned:
            self.env.close()


def _final(info: Info) -> Any:
    return next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
