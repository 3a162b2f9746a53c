"""Shrink and perturb (Ash and Adams, arXiv 1910.08475): keeps a network able to learn."""

import copy

import torch
from lightning.pytorch import Callback


class ShrinkAndPerturb(Callback):
    """After each rollout, ``weight = (1 - share) * weight + share * a newly drawn one``."""

    def __init__(self, share: float = 1e-3) -> None:
        self.share = share

    @torch.no_grad()
    def on_train_batch_end(self, trainer, model, *_):
        fresh = copy.deepcopy(model.agent)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(model.seed + model.env_steps)  # alike under DDP
            fresh.build(model.spaces, critic=model.value_loss is not None)
        for weight, drawn in zip(model.agent.parameters(), fresh.parameters(), strict=True):
            weight.lerp_(drawn.to(weight.device), self.share)
