"""The protocol between collectors and simulators, over NumPy arrays or over tensors."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ppo_lightning.errors import SettingError, SimulatorError, first_line
from ppo_lightning.rollouts import making
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.runtime import randomness
from ppo_lightning.runtime.capacity import same_threads
from ppo_lightning.spaces import Arrays, Spaces
from ppo_lightning.spaces.tensors import Tensors

PACKAGE = Path(__file__).parents[1]


class Ending(NamedTuple):
    """An episode that ended on this step. Its environment has been reset already."""

    env: int
    terminated: bool
    observation: Arrays  #: the final observation
    #: The raw return and the length. The collector counts either one that is None. With None in
    #: place of the pair the game goes on, as after a lost life in Atari.
    score: tuple[float | None, int | None] | None = (None, None)


class Reachable:
    """Something that passes ``set_attr`` and ``call`` on to running environments."""

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """For each environment, the method's result, or the attribute if it is no method."""
        raise self._unreachable(name)

    def set_attr(self, name: str, values: Any) -> None:
        """A list or a tuple has a value for each environment; anything else is for all."""
        raise self._unreachable(name)

    def _unreachable(self, name: str) -> SettingError:
        return SettingError(
            f"{type(self).__name__} cannot reach '{name}' in its environments; pass it in "
            "env_kwargs, or use a back end that has call and set_attr, such as sync"
        )


class Backend(Reachable, ABC):
    """Steps ``num_envs`` simulators, and resets each when its episode ends.

    The class methods are all that a data module knows about a kind of simulator, and the others
    are all that a collector does.
    """

    #: What the agent acts on next, with a row for each simulator.
    observation: Mapping[str, Any]
    mask: Any

    def __init__(self, spaces: Spaces, num_envs: int, info_keys: Sequence[str]) -> None:
        self.spaces = spaces
        self.num_envs = num_envs
        self.info_keys = list(info_keys)

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        """What one simulator observes and does; by default, as the one from ``make()``."""
        spaces = making.read_spaces(make, drop, use_masks)
        # A back end writes observations as they come, so none may have an origin.
        return replace(
            spaces, observation=tuple(replace(e, origin=None) for e in spaces.observation)
        )

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "Backend":
        """Start the simulators. Override it if they need ``make``, or the settings in it."""
        return cls(spaces, num_envs, info_keys)

    @classmethod
    def open_for_evaluation(cls, make: EnvMaker, spaces: Spaces, episodes: int) -> "Backend":
        """Start other simulators than those that train; by default, one."""
        return cls.open(make, spaces, 1, ())

    @classmethod
    def filming(cls, make: EnvMaker, path: Path) -> EnvMaker:
        """``make``, changed so that an evaluation films its first episode."""
        raise SettingError(
            "--video needs the sync or async back end; leave it out, or film load_policy(run) in "
            "an environment of your own"
        )

    def require_evaluable(self, make: EnvMaker) -> None:
        """Refuse if ``make`` can give no simulator for evaluation while these run."""

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start new episodes; environment ``i`` is seeded with ``seed + i``."""

    @abstractmethod
    def step(self, actions: Any) -> Any:
        """Take a row of actions in each, and tell what came of them."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the simulators."""

    def snapshot(self) -> Any:
        """Bytes, or lists and dicts of them, from which ``restore`` continues exactly."""
        raise CannotSnapshot(f"{type(self).__name__} has no snapshot")

    def restore(self, snapshot: Any) -> Any:
        """Continue from a snapshot, with ``observation`` and ``mask`` as they were then."""
        raise CannotSnapshot(f"{type(self).__name__} has no snapshot")


class Environments(Backend):
    """A back end in NumPy arrays: ``GymRollouts(backend="my_file.MyBackend")``.

    It resets each simulator on the step that ends its episode. Its arrays describe the latest
    step, and the next one overwrites them.

    Attributes:
        observation: For each entry's name, ``[num_envs, *shape]``. A set's or a graph's row is
            what its ``entry.read`` gives.
        mask: The allowed actions, ``[num_envs, mask_size]``, or None without masks.
        reward: ``[num_envs]``.
        info: For each environment, those of ``info_keys`` that the step reported.
    """

    observation: Arrays
    mask: np.ndarray | None

    def __init__(self, spaces: Spaces, num_envs: int, info_keys: Sequence[str]) -> None:
        super().__init__(spaces, num_envs, info_keys)
        self.observation = {
            entry.name: np.zeros((num_envs, *entry.shape), entry.stored_dtype)
            for entry in spaces.observation
        }
        for entry in spaces.sets:
            self.observation[entry.name][:] = entry.empty
        self.mask = spaces.all_allowed(num_envs) if spaces.mask_source else None
        self.reward = np.zeros(num_envs, np.float32)
        self.info: list[dict[str, Any]] = [{} for _ in range(num_envs)]

    def observation_in(self, row: int) -> Arrays:
        """A copy of one row's, as an ``Ending`` takes it."""
        return {name: values[row].copy() for name, values in self.observation.items()}

    def set_mask(self, row: int, mask: Any) -> None:
        """From a mask as an environment gives it, once the row's observation is written."""
        if self.spaces.ragged_masks:
            seen = {entry.name: self.observation[entry.name][row] for entry in self.spaces.sets}
            flags = self.spaces.mask_cells(mask, seen)
        else:
            flags = self.spaces.flatten_mask(mask)
        if self.mask is not None:
            self.mask[row] = flags

    @abstractmethod
    def step(self, actions: Arrays) -> list[Ending]:
        """Take a row of actions in each, fill the arrays, and return the episodes that ended."""


class BatchedEnvironments(Backend):
    """A back end in tensors, on the simulator's device. It overwrites none, and reads none back."""

    observation: Tensors
    mask: Tensor | None
    #: Those of ``info_keys`` that are 0 where they are not reported. The others are NaN.
    signals: Container[str] = ()

    @abstractmethod
    def step(self, actions: Tensors) -> dict[str, Any]:
        """``reward``, ``terminated``, ``done`` and ``next_observation``, from before any reset.

        It may add ``info``; ``valid``, which is False in rows whose action did not count; and
        ``raw_reward`` and ``game_over``, where ``reward`` and ``done`` do not keep the score.
        """

    def check(self, steps: dict[str, Any]) -> None:
        """Look over a rollout's ``[B, T]`` steps. Here it may read values back."""


class CannotSnapshot(Exception):
    """The simulators' state cannot be saved or restored; the message says why."""


class PartlyRestored(CannotSnapshot):
    """The simulators go on from a snapshot that is known not to hold all of their state."""


def one_each(values: Any, num_envs: int) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values] * num_envs


def no_attribute(name: str) -> SettingError:
    return SettingError(
        f"neither the environments nor their wrappers have an attribute '{name}'; check its "
        "spelling, or give it a value in the environment's constructor"
    )


def not_evaluable(cause: object) -> SettingError:
    return SettingError(
        f"evaluation needs an environment of its own; leave out eval_every, or allow one ({cause})"
    )


@same_threads()
def require_another(make: Callable[[], Any], is_held: Callable[[Any], bool]) -> None:
    """Try making an environment for evaluation, which must not be one that trains."""
    try:
        with randomness.undisturbed():
            env = make()
    except SettingError as error:
        raise not_evaluable(error) from error
    if is_held(env):
        raise not_evaluable("the function gave the training environment again")
    env.close()


def failure(what: str, error: Exception) -> SimulatorError:
    """With the line that raised, if that is not the library's."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = PACKAGE in Path(frame.filename).parents
    place = "" if ours else f" ({Path(frame.filename).name}, line {frame.lineno})"
    return SimulatorError(f"{what}: {first_line(error)}{place}")
