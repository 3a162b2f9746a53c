"""The update is that of one process with all the data, however the weights lie in memory."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import collect, fit, small_data, small_ppo
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close
from toy_envs import AnySpaces

from ppo_lightning import CNN, PPO, TRPO, ActorCritic, Objective


class Spread(Objective):
    """Not a mean over steps: each process's own variance misses that between the processes."""

    def forward(self, batch):
        return {"loss": batch["value"].var() + batch["log_prob"].logsumexp(0)}


def on_given_rows(base):
    class OnGivenRows(base):
        def training_step(self, rollout, batch_idx):
            rows = self.given.chunk(self.trainer.world_size)[self.global_rank]
            super().training_step(rows.clone(), batch_idx)

    return OnGivenRows


SGD = {"optimizer": torch.optim.SGD, "learning_rate": 0.1, "minibatch_size": 64, "update_epochs": 2}
SCALAR = SGD | {"extra_objectives": {"spread": Spread()}}


@pytest.mark.parametrize(
    ("base", "settings", "uneven"),
    [(PPO, SCALAR, False), (PPO, SCALAR | {"compile": True}, True), (TRPO, SGD, True)],
    ids=["scalar loss", "compiled scalar loss", "trpo"],
)
def test_two_processes_take_the_step_of_one(base, settings, uneven, traced_only):
    def weights(processes):
        seed_everything(0, verbose=False)
        model = on_given_rows(base)(agent=ActorCritic(hidden_sizes=[4]), **settings)
        data = small_data(rollouts=1, num_envs=4 // processes)
        model.given = collect(small_data(num_envs=4), model.agent)
        if uneven:
            model.given["valid"] = torch.arange(16) < torch.tensor([[16], [16], [3], [2]])
        parallel = {"devices": 2, "strategy": "ddp_fork"} if processes > 1 else {}
        fit(model, data, max_epochs=1, **parallel)
        return dict(model.agent.named_parameters())

    assert_close(weights(2), weights(1), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("when", "compile"),
    [("on_fit_start", False), ("on_train_batch_end", False), ("on_train_batch_end", True)],
)
def test_channels_last_trains_the_same_weights(when, compile, traced_only):
    def weights(layout, compile):
        grids = partial(AnySpaces, Box(0, 255, (3, 5, 5), np.uint8), Discrete(2))
        adam = partial(torch.optim.Adam, eps=1e-3)
        agent = ActorCritic(hidden_sizes=[], encoders={"observation": CNN(8, [(4, 3, 1)])})
        model = small_ppo(agent=agent, optimizer=adam, compile=compile)
        move = LambdaCallback(**{when: lambda *_: model.to(memory_format=layout)})
        fit(model, small_data(grids), [move])
        return model.state_dict()

    expected = weights(torch.contiguous_format, False)
    found = weights(torch.channels_last, compile)
    assert_close(found, expected, rtol=1e-3, atol=1e-5, check_stride=False)


class InDouble(Objective):
    def __init__(self):
        super().__init__()
        self.place = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, batch):
        return {"loss": 3 * self.place.float()}


def test_parameters_of_several_types_are_clipped_together():
    model = small_ppo(
        extra_objectives={"own": InDouble()},
        optimizer=torch.optim.SGD,
        learning_rate=1,
        update_epochs=1,
        minibatch_size=32,
    )
    (row,) = fit(model, small_data(rollouts=1))
    assert row["update/gradient_norm"] > 3
    expected = -3 * 0.5 / row["update/gradient_norm"]
    assert model.extra_objectives["own"].place.item() == pytest.approx(expected)
