"""From any way of naming an environment to the data module that ``fit`` would need for it."""

import importlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import gymnasium as gym
from torchrl.envs import EnvBase

from ppo_lightning.errors import SettingError, missing_extra
from ppo_lightning.games.rollouts import PettingZooRollouts
from ppo_lightning.rollouts.backends.vector_making import is_vector
from ppo_lightning.rollouts.gym_rollouts import GymRollouts
from ppo_lightning.rollouts.making import EnvMaker, is_path, naming_failures, takes
from ppo_lightning.rollouts.tensor_env import TensorEnv
from ppo_lightning.storage.recipes import import_object

Data = GymRollouts | PettingZooRollouts
GAME = "game"
#: Few copies play long episodes. A step of a batch costs little more than one of a single copy.
COPIES = {"sync": 1, "async": 2, "tensor": 16, GAME: 4}
OTHER_COPIES = 8
LONGEST_ROLLOUT = 256


class Borrowed(gym.Wrapper[Any, Any, Any, Any]):
    """An environment that its owner closes."""

    def close(self) -> None:
        pass


def data_for(env: Any, given: Mapping[str, Any]) -> Data:
    """``given`` has only the settings that the user chose."""
    settings = {**given, "rollout_steps": LONGEST_ROLLOUT}
    if is_vector(env):
        return GymRollouts(env, **_without(["teams"], "a single agent", settings))
    if isinstance(env, gym.Env):
        _without(["teams", "env_kwargs", "backend", "num_envs"], "one that is made", settings)
        return GymRollouts(lambda: Borrowed(env), num_envs=1, **settings)
    kind = settings.get("backend")
    if kind in (None, "sync", "async"):  # which games have too
        found = _kind(env, settings.get("env_kwargs", {}))
        kind = kind if kind == "async" and found != GAME else found
    settings.setdefault("num_envs", COPIES.get(kind, OTHER_COPIES))
    if kind == GAME:
        return PettingZooRollouts(env, **_without(["wrappers", "drop"], "a game", settings))
    settings["backend"] = kind
    return GymRollouts(env, **_without(["teams"], "a single agent", settings))


def _without(names: list[str], what: str, settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings.keys() & names:
        raise SettingError(f"{name} does not apply to this environment, {what}; leave it out")
    return settings


def _kind(env: Any, env_kwargs: Mapping[str, Any]) -> str:
    """``GAME``, or a back end. What is neither is left for ``GymRollouts`` to refuse."""
    make = EnvMaker(env, env_kwargs)
    with naming_failures(make):
        if isinstance(env, str) and env not in gym.registry:
            if _is_game_id(env):
                return GAME
            env = _imported(env)
        if inspect.ismodule(env) or (hasattr(env, "possible_agents") and not callable(env)):
            return GAME
        if isinstance(env, TensorEnv) or not callable(env):
            return "sync"
        for base, kind in ((gym.Env, "sync"), (TensorEnv, "tensor")):
            if inspect.isclass(env) and issubclass(env, base) and not takes(env, "num_envs"):
                return kind
        sized = {"num_envs": 1} if takes(env, "num_envs") else {}
        made = env(**sized | make.arguments(env, 0))
    try:
        return _kind_of_made(made)
    finally:
        if hasattr(made, "close"):
            made.close()


def _kind_of_made(env: Any) -> str:
    if isinstance(env, EnvBase):
        return GAME if getattr(env, "group_map", None) else "torchrl"
    if isinstance(env, TensorEnv):
        return "tensor"
    if is_vector(env):
        return "vector"
    return GAME if hasattr(env, "possible_agents") else "sync"


def _imported(name: str) -> Any:
    """The module or the object that it names, or the name itself if it is an id."""
    if not (is_path(name) or name.isidentifier()):
        return name
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or ""):  # the module is there, and what it needs is not
            raise
        if error.name in ("pettingzoo", "mpe2"):
            raise missing_extra("games", name) from error
        return import_object(name) if is_path(name) else name
    if hasattr(module, "parallel_env") or hasattr(module, "env"):
        return module
    raise SettingError(f"'{name}' is a module; name the class in it, as in {name}.MyEnv")


def _is_game_id(name: str) -> bool:
    module, _, game_id = name.rpartition(":")
    if module == "vmas" or game_id.startswith("mpe/"):
        return True
    if module:
        importlib.import_module(module)
    known: list[str] = []
    with suppress(ImportError):  # no PettingZoo, or one from before its registry
        from pettingzoo import aec_registry, parallel_registry

        known = [*aec_registry, *parallel_registry]
    # By the family, so that a misspelt game gets the error which lists its nearest.
    return game_id not in gym.registry and _family(game_id) in map(_family, known)


def _family(game_id: str) -> str:
    return game_id.split("/")[0].split("-v")[0]
