"""Phasic Policy Gradient, GePPO and GAIL beside plain PPO, on Pendulum and with no tuning.

PYTHONPATH=examples/papers python benchmarks/phases.py
"""

import logging
import tempfile
from statistics import fmean

import torch
from defaults import QUIET, SEEDS
from gail import GAIL
from geppo import GePPO, LaggedClipLoss, LaggedGAE
from lightning.pytorch import Trainer, seed_everything
from ppg import PPG

from ppo_lightning import PPO, GymRollouts

STEPS = 50_000


def train(make, seed: int, steps: int = STEPS) -> tuple[PPO, GymRollouts]:
    seed_everything(seed, verbose=False)
    model, data = make(), GymRollouts("Pendulum-v1", total_steps=steps)
    Trainer(accelerator="cpu", enable_model_summary=False, **QUIET).fit(model, data)
    return model, data


def evaluated(model: PPO, data: GymRollouts) -> int:
    return round(fmean(data.evaluate(model.agent, 20, seed=1000)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        expert, data = train(PPO, seed=9, steps=100_000)
        print("the expert:", round(fmean(data.record(expert.agent, 10, 0, file.name))), flush=True)
        methods = {
            "PPO": PPO,
            "PPG": PPG,
            # Four rollouts in minibatches of four times the size make as many optimiser steps.
            "GePPO": lambda: GePPO(
                estimator=LaggedGAE(), policy_loss=LaggedClipLoss(), minibatch_size=1024
            ),
            "GAIL": lambda: PPO(transforms=[GAIL(file.name)]),
        }
        for name, make in methods.items():
            print(f"{name}: {[evaluated(*train(make, seed)) for seed in SEEDS]}", flush=True)
