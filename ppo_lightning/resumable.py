"""A Lightning module's life around an agent: building, collecting, saving and resuming."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning import checkpoints, processes, randomness
from ppo_lightning.agents import Agent
from ppo_lightning.episodes import Episodes
from ppo_lightning.errors import PPOWarning, SettingError
from ppo_lightning.recipes import from_recipe, recipe_or_none
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.spaces import Spaces
from ppo_lightning.transforms import Transform

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
MASK_SOURCES = {
    "info": 'info["action_mask"]',
    "observation": "the action_mask observation entry",
    "method": "the action_masks() method",
}


class Resumable(LightningModule):
    def __init__(self, agent: Agent, transforms: Sequence[Transform], critic: bool) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.agent = agent
        self.transforms: Any = torch.nn.ModuleList(transforms)
        self.has_critic = critic
        self.spaces: Spaces | None = None
        self.env_steps = 0
        self.episodes = Episodes()
        self.shuffling = torch.Generator()
        self.seed: int | None = None
        self._elapsed = 0.0
        self._started: float | None = None
        self._resume_from: dict[str, Any] | None = None
        self._final_states: list[dict[str, Any]] = []

    @property
    def data(self) -> Rollouts:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, Rollouts):
            raise SettingError("pass fit a data module that collects rollouts, such as GymRollouts")
        return data

    @property
    def elapsed(self) -> float:
        """Seconds of training, those before a resume included."""
        return self._elapsed + (0 if self._started is None else time.perf_counter() - self._started)

    def build(self, data: Rollouts) -> None:
        """Make the networks for these spaces, and refuse settings that do not fit the data."""
        data.require_suitable(self.agent)
        if self.spaces is None:
            self.agent.build(data.spaces, critic=self.has_critic)
            self.spaces = data.spaces
        self.spaces.require_same(data.spaces)

    def setup(self, stage: str) -> None:
        processes.disconnect()  # an earlier fit may have failed in mid-message
        if self.trainer.precision not in PRECISIONS:
            raise SettingError(
                f"precision={self.trainer.precision} is not supported; "
                f"use one of {', '.join(PRECISIONS)}"
            )
        self.build(self.data)
        self.agent.train()  # a pretrained model comes in eval mode, which Lightning warns about
        if self.seed is None:
            self.seed = processes.gather(int(torch.randint(2**31, ())))[0]
        if recipe_or_none(self.agent) is None:
            warnings.warn(
                f"An argument of {type(self.agent).__name__} is not plain data, so checkpoints "
                "cannot rebuild it. Load them with load_policy(path, agent=...).",
                PPOWarning,
                stacklevel=2,
            )
        if source := self.data.spaces.mask_source:
            rank_zero_info(f"Using action masks from {MASK_SOURCES[source]}.")

    def on_train_start(self) -> None:
        assert self.seed is not None
        # Here and not earlier, or Lightning warns about modules in eval mode.
        self.agent.eval()
        saved, self._resume_from = self._resume_from, None
        acting, shuffling, others = randomness.derive_seeds(
            self.seed, self.global_rank, self.env_steps, count=3
        )
        self.shuffling.manual_seed(shuffling)
        if self.trainer.world_size > 1:
            randomness.seed_globals(others)
        for part in (self.agent, *self.transforms):
            part.local_state = {}
        self.data.start(self.agent, acting)
        # After the workers have forked, so that they hold no socket open when this process dies.
        processes.connect(getattr(self.trainer.strategy, "_timeout", None) or default_pg_timeout)
        if saved is not None:
            reasons = [reason for reason in processes.gather(self._restore(saved)) if reason]
            how = f"not exactly: episodes restart, since {reasons[0]}" if reasons else "exactly"
            rank_zero_info(f"Resuming at {self.env_steps:,} steps, {how}.")
        self.trainer.should_stop = self.env_steps >= self.data.total_steps
        self._started = time.perf_counter()

    def on_train_end(self) -> None:
        self._elapsed, self._started = self.elapsed, None
        # For a save_checkpoint call after fit, when the environments are closed.
        self._final_states = processes.gather(self._own_state())
        processes.disconnect()
        self.agent.train()

    def policy_record(self) -> dict[str, Any]:
        """All that a checkpoint needs, beside the weights, to rebuild and evaluate the policy."""
        assert self.spaces is not None
        return {
            "format_version": checkpoints.FORMAT_VERSION,
            "agent": recipe_or_none(self.agent),
            "critic": self.has_critic,
            "spaces": self.spaces.to_plain(),
            "data": recipe_or_none(self.data),
            "rollout_steps": self.data.rollout_steps,
            "env_steps": self.env_steps,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.make_loadable(checkpoint)
        running = self.data.collector is not None
        checkpoint[checkpoints.KEY] = self.policy_record() | {
            "seed": self.seed,
            "elapsed": self.elapsed,
            "episodes": list(self.episodes.latest),
            "processes": processes.gather(self._own_state()) if running else self._final_states,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoints.require_known_format(checkpoint, "the checkpoint")
        saved = checkpoint[checkpoints.KEY]
        if self.spaces is None:  # load_from_checkpoint, which knows no data module
            if saved["agent"] is not None:
                self.agent = from_recipe(saved["agent"], Agent, torch.nn.Module)
            self.spaces = Spaces.from_plain(saved["spaces"])
            self.agent.build(self.spaces, critic=self.has_critic)
        Spaces.from_plain(saved["spaces"]).require_same(self.spaces)
        if "processes" in saved:
            self.env_steps, self.seed, self._elapsed = (
                saved["env_steps"],
                saved["seed"],
                saved["elapsed"],
            )
            self.episodes = Episodes(saved["episodes"])
            self._resume_from = saved

    def _own_state(self) -> dict[str, Any]:
        assert self.data.collector is not None
        return {
            "device": self.device.type,
            "num_envs": self.data.num_envs,
            "collector": self.data.collector.state_dict(),
            "shuffling": self.shuffling.get_state(),
            "generators": randomness.global_state(self.device),
            "parts": [
                {key: value.cpu() for key, value in part.local_state.items()}
                for part in (self.agent, *self.transforms)
            ],
        }

    def _restore(self, saved: dict[str, Any]) -> str | None:
        """Put back this process's own state, or say why that cannot be done."""
        assert self.data.collector is not None
        states = saved["processes"]
        if len(states) != self.trainer.world_size:
            return f"the process count was {len(states)} and is now {self.trainer.world_size}"
        own = states[self.global_rank]
        for key, now in (("device", self.device.type), ("num_envs", self.data.num_envs)):
            if own[key] != now:
                return f"{key} was {own[key]} and is now {now}"
        self.shuffling.set_state(own["shuffling"])
        try:
            self.data.collector.load_state_dict(own["collector"])
        except CannotSnapshot as reason:
            return f"the simulators could not be saved ({reason})"
        randomness.restore_global_state(own["generators"], self.device)
        for part, state in zip((self.agent, *self.transforms), own["parts"], strict=True):
            part.local_state = {key: value.to(self.device) for key, value in state.items()}
        return None
