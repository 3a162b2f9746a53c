"""Saving live Gymnasium environments, to be loaded into newly made ones.

Pickling an environment is not enough: MuJoCo, Atari and Box2D ones pickle as their constructor's
arguments and come back at their start. So each simulator's attributes are pickled, and whatever
cannot or need not be is named in the stream and taken from the new environment.
"""

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from gymnasium.utils import EzPickle

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import Env
from ppo_lightning.runtime import randomness

CPU = torch.device("cpu")
# The parts of a MuJoCo model that domain randomisation changes; meshes and textures take megabytes.
MODEL_PREFIXES = ("actuator_", "body_", "dof_", "geom_", "jnt_", "site_", "tendon_")


def dump(envs: Sequence[Env], extra: Any) -> bytes:
    stream = io.BytesIO()
    kept = {id(part): name for name, part in _kept(envs).items()}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, EzPickle) and id(value) not in kept:
                raise CannotSnapshot(
                    f"a {type(value).__name__} inside it pickles without its state"
                )
            return kept.get(id(value))

    try:
        simulators = [(_attributes(env.unwrapped), _engine_state(env.unwrapped)) for env in envs]
        # Users' environments often draw from the global generators.
        generators = randomness.global_state(CPU)
        Pickler(stream).dump((list(envs), simulators, generators, extra))
    except Exception as error:
        raise CannotSnapshot(first_line(error)) from error
    return zlib.compress(stream.getvalue(), 1)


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


def _attributes(simulator: Any) -> Any:
    return vars(simulator) if isinstance(simulator, EzPickle) else simulator.__getstate__() or {}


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


def _engine_state(simulator: Any) -> Any:
    if _is_mujoco(simulator):
        names = [name for name in dir(simulator.model) if name.startswith(MODEL_PREFIXES)]
        model = {name: getattr(simulator.model, name) for name in names}
        # Mostly zeros, and a megabyte for each environment until it is compressed.
        return zlib.compress(pickle.dumps(simulator.data), 1), model, simulator.model.opt.gravity
    return simulator.ale.cloneState(include_rng=True) if hasattr(simulator, "ale") else None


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
