"""The data module for simulated environments, on any back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SettingError, SimulatorError, require_positive, require_range
from ppo_lightning.rollouts.backends import envpool, torchrl_specs
from ppo_lightning.rollouts.backends.in_process import InProcess
from ppo_lightning.rollouts.backends.torchrl import TorchRLCollector
from ppo_lightning.rollouts.backends.workers import Workers
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.collector import ArrayCollector, RolloutCollector
from ppo_lightning.rollouts.environments import Environments
from ppo_lightning.rollouts.making import EnvMaker, read_spaces, spaces_of
from ppo_lightning.rollouts.spare import Spare
from ppo_lightning.runtime import randomness
from ppo_lightning.runtime.capacity import require_memory, usable_cores
from ppo_lightning.spaces import Spaces

Backend = Literal["sync", "async", "envpool", "torchrl"]
# A greedy policy can walk in circles for ever where the environment sets no time limit.
LONGEST_EVALUATION_EPISODE = 30_000
SMALLEST_ENVIRONMENT_BYTES = 4_000


class GymRollouts(Rollouts):
    """Rollouts from Gymnasium, EnvPool or TorchRL environments.

    Args:
        env_id: A Gymnasium id, also as ``module:Env-v0``; from Python, also a function that makes
            an environment. With ``backend=torchrl``, also the class path of an ``EnvBase``.
        env_kwargs: Arguments for the environment.
        num_envs: Environments in each training process.
        rollout_steps: Steps that each environment takes between updates.
        total_steps: Training stops at the first rollout that reaches this, over all processes.
        backend: ``sync`` (this process), ``async`` (workers), ``envpool`` or ``torchrl``.
        num_workers: Worker processes, or EnvPool's threads. By default one for each usable core.
        worker_timeout: Seconds after which a silent worker counts as hung.
        wrappers: Wrappers, innermost first: each a class path, or ``class_path`` and ``init_args``.
            A bare name is looked up in ``gymnasium.wrappers``.
        info_keys: ``info`` entries to keep in the batch and log, such as a success flag.
        drop: Observation entries to leave out.
        use_masks: Obey the environment's action masks, if it has any.
    """

    def __init__(
        self,
        env_id: str | Callable[..., Any] = "CartPole-v1",
        *,
        env_kwargs: dict[str, Any] | None = None,
        num_envs: int = 8,
        rollout_steps: int = 128,
        total_steps: int = 100_000,
        backend: Backend = "sync",
        num_workers: int | None = None,
        worker_timeout: float = 60.0,
        wrappers: Sequence[str | dict[str, Any]] = (),
        info_keys: Sequence[str] = (),
        drop: Sequence[str] = (),
        use_masks: bool = True,
    ) -> None:
        super().__init__(num_envs, rollout_steps, total_steps)
        if backend not in get_args(Backend):
            raise SettingError(f"backend={backend!r} is not one of {get_args(Backend)}")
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
        self.info_keys = [info_keys] if isinstance(info_keys, str) else list(info_keys)
        self.drop = [drop] if isinstance(drop, str) else list(drop)
        self.use_masks = use_masks
        self._spare = Spare()

    @property
    def make_env(self) -> EnvMaker:
        return self._spare.offered_to(EnvMaker(self.env_id, self.env_kwargs, self.wrappers))

    def read_spaces(self) -> Spaces:
        readers = {"envpool": envpool.read_spaces, "torchrl": torchrl_specs.read_spaces}
        if self.backend == "sync" and self.num_envs == 1:
            spaces = spaces_of(self._spare.keep(self.make_env), self.drop, self.use_masks)
        else:
            read = readers.get(self.backend, read_spaces)
            spaces = read(self.make_env, self.drop, self.use_masks)
        # Observations now and next, an action with its distribution, and a dozen scalars.
        step = sum(2 * entry.size * entry.stored_dtype.itemsize for entry in spaces.observation)
        step += sum(12 * entry.size for entry in spaces.action) + 5 * spaces.mask_size + 64
        require_memory(
            self.num_envs * (self.rollout_steps * step + SMALLEST_ENVIRONMENT_BYTES),
            f"a rollout of num_envs={self.num_envs} x rollout_steps={self.rollout_steps}",
            "lower either"
            + (
                f", or the action's {spaces.mask_size:,} choices"
                if spaces.mask_size > 10_000
                else ""
            ),
        )
        return spaces

    def make_collector(self, agent: Acting) -> RolloutCollector:
        if self.backend != "sync":
            self._spare.close()
        if self.backend == "torchrl":
            return TorchRLCollector(
                self.make_env, self.spaces, agent, self.num_envs, self.rollout_steps, self.info_keys
            )
        arguments = (self.make_env, self.spaces, self.num_envs, self.info_keys)
        workers = self.num_workers or usable_cores()
        envs: Environments
        if self.backend == "envpool":
            envs = envpool.EnvPool(*arguments, workers)
        elif self.backend == "async":
            envs = Workers(*arguments, workers, self.worker_timeout)
        else:
            envs = InProcess(*arguments)
        return ArrayCollector(envs, agent, self.rollout_steps)

    def require_evaluable(self) -> None:
        if self.backend not in ("sync", "async"):
            return
        remedy = "evaluation needs an environment of its own; leave out eval_every, or allow one"
        try:
            with randomness.undisturbed():
                env = self.make_env()
        except SettingError as error:
            raise SettingError(f"{remedy} ({error})") from error
        training = getattr(getattr(self.collector, "envs", None), "envs", [])
        if any(env.unwrapped is other.unwrapped for other in training):
            raise SettingError(f"{remedy} (the function gave the training environment again)")
        env.close()

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._spare.close()

    def evaluate(
        self, agent: Acting, episodes: int, seed: int, sample: bool = False
    ) -> list[float]:
        if built_for := getattr(agent, "built_for", None):
            self.read_as(built_for[0])
        make = replace(self.make_env, default_time_limit=LONGEST_EVALUATION_EPISODE)
        collector: RolloutCollector
        if self.backend == "torchrl":
            collector = TorchRLCollector(make, self.spaces, agent, None, 64, greedy=not sample)
        else:
            kind = envpool.EnvPool if self.backend == "envpool" else InProcess
            collector = ArrayCollector(kind(make, self.spaces, 1), agent, 64, greedy=not sample)
        try:
            collector.set_seed(seed)
            return _play(collector, episodes)
        finally:
            collector.shutdown()


def _play(collector: RolloutCollector, episodes: int) -> list[float]:
    """Each environment plays the same number of episodes, or short ones would be favoured."""
    returns: list[list[float]] = [[] for _ in range(collector.num_envs)]
    share = -(-episodes // collector.num_envs)
    for batch in collector:
        for played, row in zip(
            returns, batch.select("episode_return", "episode_length"), strict=True
        ):
            played += row["episode_return"][row["episode_length"] > 0].tolist()
        fewest = min(map(len, returns))
        if fewest >= share:
            break
        if collector.steps_taken > 4 * (fewest + 1) * LONGEST_EVALUATION_EPISODE:
            raise SimulatorError(
                "an evaluation episode does not end; give the environment a time limit"
            )
    return [played[turn] for turn in range(share) for played in returns][:episodes]
