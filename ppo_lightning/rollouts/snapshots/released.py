"""Loading the first release's snapshots, which hold each simulator's attributes by value."""

import io
import pickle
import zlib
from collections.abc import Sequence
from typing import Any

from gymnasium.utils import EzPickle

from ppo_lightning.rollouts.making import Env
from ppo_lightning.rollouts.snapshots import contents
from ppo_lightning.rollouts.snapshots.restricted.allowed import Allowed
from ppo_lightning.rollouts.snapshots.restricted.unpickler import Restricted
from ppo_lightning.rollouts.snapshots.trust import Trusted, needs_trust

#: The parts of a MuJoCo model that it saved.
MODEL_PREFIXES = ("actuator_", "body_", "dof_", "geom_", "jnt_", "site_", "tendon_")


def load(snapshot: bytes, fresh: Sequence[Env], allowed: Allowed) -> tuple[list[Env], Any, Any]:
    """The environments around the simulators of ``fresh``, the generators, and the extra."""
    stream, kept = zlib.decompress(snapshot), _kept(fresh)

    class Full(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            return kept[name]

    class AsData(Restricted):
        def persistent_load(self, name: Any) -> Any:
            return kept[name]

    if isinstance(snapshot, Trusted):
        loaded = Full(io.BytesIO(stream)).load()
    else:
        loaded = AsData(stream, allowed).run(AsData.load)
        for env in fresh:
            if not allowed.may_write(env.unwrapped):
                raise needs_trust(f"calls {type(env.unwrapped).__name__}.__setstate__")
    envs, simulators, generators, extra = loaded
    for env, (attributes, engine) in zip(fresh, simulators, strict=True):
        own_hook = not isinstance(env.unwrapped, EzPickle) and getattr(
            env.unwrapped, "__setstate__", None
        )
        (own_hook or vars(env.unwrapped).update)(attributes)
        _restore_engine(env.unwrapped, engine)
    return envs, generators, extra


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
        data, model, gravity = state
        for name, values in model.items():
            if name.startswith(MODEL_PREFIXES):
                getattr(simulator.model, name)[...] = values
        simulator.model.opt.gravity[:] = gravity
        contents.write_data(simulator.data, data)
    elif hasattr(simulator, "ale"):
        simulator.ale.restoreState(state)
