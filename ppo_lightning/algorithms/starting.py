"""What happens between a call of ``fit`` and its first rollout."""

from typing import TYPE_CHECKING

import torch
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.algorithms import building, hyperparameters
from ppo_lightning.callbacks import evaluation
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.runtime import processes, randomness
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage.state.owners import own_attributes
from ppo_lightning.updates import Learner

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

MASK_SOURCES = {
    "info": 'info["action_mask"]',
    "observation": "the action_mask observation entry",
    "method": "the action_masks() method",
}


def shared_seed() -> int:
    """One draw from torch's generator, the same in every process."""
    return processes.gather(int(torch.randint(2**31, ())))[0]


def prepare_to_fit(module: "OnPolicy") -> None:
    module.agent.train()  # a pretrained model comes in eval mode, which Lightning warns about
    _require_learners_in_sight(module)
    hyperparameters.warn_of_edits(module)
    building.warn_if_not_plain(module.agent)
    for learner in module.components.learners.values():
        learner.restart()


def _require_learners_in_sight(module: "OnPolicy") -> None:
    """One in a plain container would go without the run's precision, processes and checkpoints."""
    known = module.components.learners.values()
    for layer in module.modules():
        for name, value in own_attributes(layer).items():
            items = list(value.values()) if isinstance(value, dict) else value
            held = items if isinstance(items, list | tuple) else ()
            if any(isinstance(each, Learner) and each not in known for each in held):
                raise SettingError(
                    f"{type(layer).__name__}.{name} keeps a Learner in a {type(value).__name__}, "
                    "where the run does not find it; use an nn.ModuleList or an nn.ModuleDict"
                )


def announce_masks(spaces: Spaces) -> None:
    if spaces.mask_source:
        rank_zero_info(f"Using action masks from {MASK_SOURCES[spaces.mask_source]}.")


def start_collecting(module: "OnPolicy") -> None:
    """Seed this process and start its environments. A resume then puts its own state back."""
    building.switch_off_dropout(module.agent)  # not earlier, or Lightning warns of eval mode
    assert module.seed is not None
    acting, shuffling, others = randomness.derive_seeds(
        module.seed, module.global_rank, module.env_steps, count=3
    )
    module.shuffling.manual_seed(shuffling)
    if module.trainer.world_size > 1:
        randomness.seed_globals(others)
        # Or the first rollout would undo what a resume gives each process's buffers.
        module.trainer.strategy.model.broadcast_buffers = False
    for _, owner in module.components.with_local_state():
        owner.local_state = {}
    building.agree_on_spaces(module)
    module.data.start(module.agent, acting)
    if evaluation.periodic_evaluations(module.trainer):
        module.data.require_evaluable()


def stop_if_finished(module: "OnPolicy") -> None:
    trainer, total_steps = module.trainer, module.data.total_steps
    trainer.should_stop = module.env_steps >= total_steps
    if trainer.should_stop and trainer.ckpt_path is None:
        warn(
            f"There is nothing to train: the model has taken {module.env_steps:,} steps, and "
            f"total_steps={total_steps:,} counts those too. Raise it."
        )
