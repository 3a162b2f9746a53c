"""The data module for simulated environments, on any back end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from gymnasium.vector import VectorEnv

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.rollouts import making, sizes
from ppo_lightning.rollouts.backends import (
    envpool,
    tensor,
    tensor_making,
    torchrl_specs,
    vector_making,
)
from ppo_lightning.rollouts.backends.choosing import Backend, backend_for, users_backend
from ppo_lightning.rollouts.backends.in_process import InProcess
from ppo_lightning.rollouts.backends.torchrl import TorchRL, TorchRLCollector
from ppo_lightning.rollouts.backends.vector import Vector
from ppo_lightning.rollouts.backends.vector_adapters import find, is_isaac_lab
from ppo_lightning.rollouts.backends.workers import Workers
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.batched.stepping import SteppingCollector
from ppo_lightning.rollouts.collector import ArrayCollector, RolloutCollector
from ppo_lightning.rollouts.environments import Environments
from ppo_lightning.rollouts.flaws import Flaws
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.playing import LONGEST_EVALUATION_EPISODE, play, record
from ppo_lightning.rollouts.recording import Recording
from ppo_lightning.rollouts.signals import Signals, signal_names
from ppo_lightning.rollouts.spare import Spare
from ppo_lightning.runtime import randomness
from ppo_lightning.runtime.capacity import usable_cores
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage.episodes import write_episodes

DEFAULT_ENVS = 8
EVALUATION_STEPS = 64


class GymRollouts(Rollouts):
    """Rollouts from Gymnasium, tensor, EnvPool or TorchRL environments, or from your own back end.

    Args:
        env_id: A Gymnasium id, also as ``module:Env-v0``, or the path of an environment's class;
            from Python, also a function that makes one, or a ``VectorEnv``. With ``backend=tensor``
            a ``TensorEnv``'s class or its path, and with ``backend=torchrl`` also an ``EnvBase``'s.
        env_kwargs: Arguments for the environment.
        num_envs: Environments in each training process. Left out, a ``VectorEnv``'s own number.
        rollout_steps: Steps that each environment takes between updates.
        total_steps: Training stops at the first rollout that reaches this, over all processes.
        backend: ``sync`` (this process), ``async`` (workers), ``vector``, ``tensor``, ``envpool``,
            ``torchrl``, or a subclass of ``Environments`` or its path.
        num_workers: Worker processes, or EnvPool's threads. By default one for each usable core.
        worker_timeout: Seconds after which a silent worker counts as hung.
        wrappers: Wrappers, innermost first: each a class path, or ``class_path`` and ``init_args``.
            A bare name is looked up in ``gymnasium.wrappers``, or in its ``vector``.
        info_keys: ``info`` entries to keep in the batch and log, such as a success flag.
        drop: Observation entries to leave out.
        use_masks: Obey the environment's action masks, if it has any.
        signals: ``info`` entries that count at each step, such as a cost. Each is 0 where it is not
            reported, and ``episode/NAME`` is its sum.
    """

    @sizes.sized_by_a_vector_env
    def __init__(
        self,
        env_id: str | Callable[..., Any] | VectorEnv = "CartPole-v1",
        *,
        env_kwargs: dict[str, Any] | None = None,
        num_envs: int = DEFAULT_ENVS,
        rollout_steps: int = 128,
        total_steps: int = 100_000,
        backend: str | type[Environments] = "sync",
        num_workers: int | None = None,
        worker_timeout: float = 60.0,
        wrappers: Sequence[str | dict[str, Any]] = (),
        info_keys: Sequence[str] = (),
        drop: Sequence[str] = (),
        use_masks: bool = True,
        signals: Sequence[str] = (),
    ) -> None:
        backend = backend_for(env_id, backend)
        if env_kwargs and vector_making.is_vector(env_id):
            raise SettingError(
                "a VectorEnv that is made already takes no env_kwargs; pass them where you make it"
            )
        super().__init__(num_envs, rollout_steps, total_steps)
        if info_keys and backend == "tensor":
            raise SettingError("a TensorEnv has no info; leave out info_keys, or use signals")
        if num_workers is not None:
            require_range("num_workers", num_workers, 1)
        require_positive("worker_timeout", worker_timeout)
        if wrappers and backend == "envpool":
            raise SettingError(
                "EnvPool takes no wrappers; set --data.wrappers=[] and use env_kwargs"
            )
        self.env_id = env_id
        self.env_kwargs = dict(env_kwargs or {})
        self.backend = backend
        self.num_workers = num_workers
        self.worker_timeout = worker_timeout
        self.wrappers = list(wrappers)
        self.info_keys = _listed(info_keys)
        self.drop = _listed(drop)
        self.use_masks = use_masks
        self.signals = signal_names(signals, self.info_keys)
        #: Where a vector environment says that it runs; known once the spaces are read.
        self.simulator_device = "cpu"
        self._spare = Spare()
        #: What reading the spaces has found that would spoil a run.
        self._flaws: list[str] = []
        self._resumes_checked_run = False

    def _live_arguments(self) -> dict[str, Any]:
        """It works with copies of these, which a script may change."""
        if type(self).__init__ is not GymRollouts.__init__:  # a subclass may have added its own
            return {}
        given = vars(self)["_arguments"]
        lists = {name: getattr(self, name) for name in ("wrappers", "info_keys", "drop", "signals")}
        live = {name: now for name, now in lists.items() if now != _listed(given[name])}
        if self.env_kwargs or given["env_kwargs"]:
            live["env_kwargs"] = self.env_kwargs
        return live | {"env_id": self.env_id, "num_envs": self.num_envs}

    @property
    def make_env(self) -> EnvMaker:
        first = self.trainer.global_rank * self.num_envs if self.trainer else 0
        make = EnvMaker(self.env_id, self.env_kwargs, self.wrappers, first_index=first)
        return make if vector_making.is_vector(self.env_id) else self._spare.offered_to(make)

    def read_spaces(self) -> Spaces:
        make = self.make_env
        spaces = self._read_spaces(make)
        self._flaws = make.flaws
        processes = self.trainer.num_devices if self.trainer else 1
        is_batched = self.backend in ("vector", "tensor", "torchrl")
        sizes.require_room(spaces, self.num_envs, self.rollout_steps, processes, is_batched)
        return spaces

    def _read_spaces(self, make: EnvMaker) -> Spaces:
        settings = self.drop, self.use_masks
        if self.backend == "sync" and self.num_envs == 1:
            env = self._spare.keep(make, make())
            make.flaws.extend(making.flaws(env))
            return making.spaces_of(env, *settings)
        if self.backend == "vector":
            env = self._vector(make)
            if not vector_making.is_vector(self.env_id):
                self._spare.keep(make, env)
            self.simulator_device = str(find(env, "device") or "cpu")
            make.flaws.extend(vector_making.flaws(env))
            return vector_making.spaces_of(env, *settings)
        if self.backend not in get_args(Backend):
            return users_backend(self.backend).read_spaces(make, *settings)
        readers: dict[Any, Callable[..., Spaces]] = {
            "envpool": envpool.read_spaces,
            "tensor": partial(tensor_making.read_spaces, num_envs=self.num_envs),
            "torchrl": torchrl_specs.read_spaces,
        }
        return readers.get(self.backend, making.read_spaces)(make, *settings)

    def _vector(self, make: EnvMaker) -> Any:
        if make.spare:
            env = make.spare.pop()
        else:
            env = vector_making.make_vector(make, self.num_envs, [*self.info_keys, *self.signals])
        if (size := find(env, "num_envs")) != self.num_envs:
            raise SettingError(f"'{make.name}' is a batch of {size}; set num_envs to that")
        return env

    def make_collector(self, agent: Acting) -> RolloutCollector:
        collector = self._training_collector(agent, [*self.info_keys, *self.signals])
        collector.signals = Signals(self.signals)
        return collector

    def _training_collector(self, agent: Acting, info_keys: list[str]) -> RolloutCollector:
        if self.backend not in ("sync", "vector"):
            self._spare.close()
        make, spaces, rows, steps = self.make_env, self.spaces, self.num_envs, self.rollout_steps
        flaws = Flaws(refuse=self._is_checked())
        for flaw in self._flaws:
            flaws.report(flaw)
        if self.backend == "torchrl":
            return TorchRLCollector(make, spaces, agent, rows, steps, info_keys)
        if self.backend == "tensor":
            env, compile = tensor_making.make_tensor_env(make), self._should_compile(agent)
            return tensor.TensorCollector(env, spaces, agent, rows, steps, compile=compile)
        if self.backend == "vector":
            owned = not vector_making.is_vector(self.env_id)
            vector = Vector(self._vector(make), spaces, info_keys, owned, flaws.report)
            return SteppingCollector(vector, agent, steps)
        arguments = (make, spaces, rows, info_keys)
        workers = self.num_workers or usable_cores()
        envs: Environments
        if self.backend == "envpool":
            envs = envpool.EnvPool(*arguments, workers)
        elif self.backend == "async":
            envs = Workers(*arguments, workers, self.worker_timeout)
        elif self.backend == "sync":
            envs = InProcess(*arguments)
        else:
            envs = users_backend(self.backend).open(*arguments)
        return ArrayCollector(envs, agent, steps)

    def _is_checked(self) -> bool:
        """False for a run that was stored before flaws were refused, and has to go on as it was."""
        resumes = self.trainer is not None and self.trainer.ckpt_path is not None
        return self._resumes_checked_run or not resumes

    def state_dict(self) -> dict[str, Any]:
        return {"checked": self._is_checked()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumes_checked_run = state_dict.get("checked", False)

    def _should_compile(self, agent: Any) -> bool:
        """As the module's ``compile`` says; by settings alone, so that a resume chooses alike."""
        if self.trainer is None:
            return False
        wish = getattr(self.trainer.lightning_module, "compile_update", "auto")
        if wish != "auto":
            return bool(wish)
        calls = self.total_steps // (self.num_envs * self.trainer.world_size)
        return calls >= tensor.STEPS_THAT_REPAY_COMPILING and agent.gains_from_compiling()

    def require_evaluable(self) -> None:
        remedy = "evaluation needs an environment of its own; leave out eval_every, or allow one"
        running = getattr(self.collector, "envs", None)
        if isinstance(running, Vector) and is_isaac_lab(running.env):
            raise SettingError(
                "Isaac Lab allows one simulator in a process, and evaluation would restart its "
                "training episodes; leave out eval_every, and call trainer.test after fit"
            )
        if vector_making.is_vector(self.env_id):
            raise SettingError(f"{remedy} (pass a function that makes the VectorEnv)")
        makers: dict[Any, Callable[[EnvMaker], Any]] = {
            "sync": EnvMaker.__call__,
            "async": EnvMaker.__call__,
            "vector": lambda make: vector_making.make_vector(make, 1),
            "torchrl": torchrl_specs.make_torchrl_env,
        }
        if self.backend not in makers:
            return
        try:
            with randomness.undisturbed():
                env = makers[self.backend](self._evaluation_maker())
        except SettingError as error:
            raise SettingError(f"{remedy} ({error})") from error
        if isinstance(running, InProcess | Vector | TorchRL) and running.holds(env):
            raise SettingError(f"{remedy} (the function gave the training environment again)")
        env.close()

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._spare.close()

    def evaluate(
        self, agent: Acting, episodes: int, seed: int, sample: bool = False
    ) -> list[float]:
        with self._playing(agent, episodes, seed, sample) as collector:
            return play(collector, episodes)

    def record(
        self, agent: Acting, episodes: int, seed: int, path: str | Path, sample: bool = False
    ) -> list[float]:
        """As ``evaluate``, and write the episodes into an ``.npz`` file that Cloning can read."""
        with self._playing(Recording(agent), episodes, seed, sample) as collector:
            returns, played = record(collector, episodes)
        write_episodes(Path(path).expanduser(), played, self.spaces)
        return returns

    @contextmanager
    def _playing(
        self, agent: Any, episodes: int, seed: int, sample: bool
    ) -> Iterator[RolloutCollector]:
        if built_for := getattr(agent, "built_for", None):
            self.read_as(built_for[0])
        collector = self._evaluation_collector(agent, episodes, greedy=not sample)
        try:
            if self.collector is None:  # or training has said so
                for flaw in self._flaws:
                    Flaws(refuse=False).report(flaw)
            collector.set_seed(seed)
            yield collector
        finally:
            collector.shutdown()

    def _evaluation_maker(self) -> EnvMaker:
        """Its environment is numbered after all of the training ones."""
        count, rank = (
            (self.trainer.world_size, self.trainer.global_rank) if self.trainer else (1, 0)
        )
        make = replace(self.make_env, first_index=count * self.num_envs + rank)
        return replace(make, default_time_limit=LONGEST_EVALUATION_EPISODE)

    def _evaluation_collector(self, agent: Acting, episodes: int, greedy: bool) -> RolloutCollector:
        make, spaces, steps = self._evaluation_maker(), self.spaces, EVALUATION_STEPS
        if self.backend == "torchrl":
            return TorchRLCollector(make, spaces, agent, None, steps, greedy=greedy)
        if self.backend == "tensor":
            env = tensor_making.make_tensor_env(make)  # whose buffers may have a row for each
            return tensor.TensorCollector(env, spaces, agent, self.num_envs, steps, greedy)
        if self.backend == "vector":
            given = vector_making.is_vector(self.env_id)
            if given and self.collector is not None:
                self.require_evaluable()
            rows = min(episodes, self.num_envs)
            vector = make.spare.pop() if make.spare else vector_making.make_vector(make, rows)
            return SteppingCollector(Vector(vector, spaces, owned=not given), agent, steps, greedy)
        envs: Environments
        if self.backend in get_args(Backend):
            envs = (envpool.EnvPool if self.backend == "envpool" else InProcess)(make, spaces, 1)
        else:
            envs = users_backend(self.backend).open(make, spaces, 1, ())
        return ArrayCollector(envs, agent, steps, greedy)


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str) else list(items)
