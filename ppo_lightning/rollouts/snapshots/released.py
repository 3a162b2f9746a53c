"""Loading the first release's snapshots, which hold each simulator's attributes by value."""

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from gymnasium.utils import EzPickle

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import Env
from ppo_lightning.runtime import randomness

CPU = torch.device("cpu")
#: The parts of a MuJoCo model that it saved.
MODEL_PREFIXES = ("actuator_", "body_", "dof_", "geom_", "jnt_", "site_", "tendon_")


def load(snapshot: bytes, fresh: Sequence[Env]) -> tuple[list[Env], Any]:
    """The saved environments, built around the simulators of ``fresh``. This runs pickled code."""
    kept = _kept(fresh)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return kept[name]

    try:
        envs, simulators, generators, extra = Unpickler(
            io.BytesIO(zlib.decompress(snapshot))
        ).load()
        for env, (attributes, engine) in zip(fresh, simulators, strict=True):
            own_hook = not isinstance(env.unwrapped, EzPickle) and getattr(
                env.unwrapped, "__setstate__", None
            )
            (own_hook or vars(env.unwrapped).update)(attributes)
            _restore_engine(env.unwrapped, engine)
    except Exception as error:
        raise CannotSnapshot(first_line(error)) from error
    randomness.restore_global_state(generators, CPU)
    return envs, extra


def _kept(envs: Sequence[Env]) -> dict[str, Any]:
    kept = {}
    for index, env in enumerate(envs):
        simulator = kept[f"{index}"] = env.unwrapped
        names = ["model", "data", "mujoco_renderer"] if _is_mujoco(simulator) else []
        for name in [*names, *(["ale"] if hasattr(simulator, "ale") else [])]:
            if getattr(simulator, name, None) is not None:
                kept[f"{index}.{name}"] = getattr(simulator, name)
    return kept


def _is_mujoco(simulator: Any) -> bool:
    return type(getattr(simulator, "data", None)).__name__ == "MjData"


def _restore_engine(simulator: Any, state: Any) -> None:
    if _is_mujoco(simulator):
        import mujoco

        data, model, gravity = state
        for name, values in model.items():
            getattr(simulator.model, name)[...] = values
        simulator.model.opt.gravity[:] = gravity
        mujoco.mj_copyData(simulator.data, simulator.model, pickle.loads(zlib.decompress(data)))
    elif hasattr(simulator, "ale"):
        simulator.ale.restoreState(state)
