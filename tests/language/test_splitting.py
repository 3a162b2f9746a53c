"""One rollout gives one update, however it is split by accumulation or among processes."""

import pytest
import torch
from custom_agent import LinearAgent
from helpers import collect, fit, small_data, small_ppo
from tiny_language import PROMPTS, goodness, save_model, small_agent, small_prompts
from torch import nn
from torch.testing import assert_close

from ppo_lightning import (
    ClipLoss,
    GroupBaseline,
    MonteCarlo,
    Objective,
    ReferenceKLLoss,
    SequenceClipLoss,
    TokenRollouts,
)


class Fixed(TokenRollouts):
    """Each process takes its share of one rollout."""

    def __init__(self, rollout, processes):
        super().__init__(PROMPTS, goodness, None, len(rollout) // processes, 4, total_steps=1)
        self.shares = rollout.chunk(processes)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return self.shares[self.trainer.global_rank].clone()


class OwnMeanOverResponses(Objective):
    def forward(self, batch):
        gain = batch["log_ratio"].exp() * batch["advantage"] * batch["valid"]
        return {"loss": -(gain.sum(1) / batch["valid"].sum(1).clamp(min=1)).mean()}


class Spread(Objective):
    """No weighted sum of pieces gives a deviation. It has a parameter too."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return {"loss": self.scale.square() * batch["log_prob"][batch["valid"]].std()}


OBJECTIVES = {
    "each mean": lambda: {
        "tokens": ClipLoss(),
        "responses": SequenceClipLoss(0.1, 0.1),
        "constant": ClipLoss(average_over="constant"),
        "kl": ReferenceKLLoss(1.0, average_over="responses"),
    },
    "scalars": lambda: {"own": OwnMeanOverResponses(), "spread": Spread()},
}


@pytest.mark.parametrize("objectives", OBJECTIVES)
def test_the_update_and_its_metrics_do_not_depend_on_the_split(objectives):
    folder = save_model()
    rollout = collect(small_prompts(num_envs=16, responses_per_prompt=4), small_agent(folder))
    rollout["reward"] = torch.where(rollout["episode_length"] > 0, torch.randn(16, 4), 0)
    rollout["valid"][:3] = False  # so the processes differ in responses as well as in tokens

    def train(accumulation, processes):
        model = small_ppo(
            agent=small_agent(folder),
            estimator=GroupBaseline(),
            extra_objectives=OBJECTIVES[objectives](),
            optimizer=torch.optim.SGD,
            learning_rate=0.03,
            max_grad_norm=None,
            minibatch_size=64,
            accumulation=accumulation,
        )
        parallel = {"devices": 2, "strategy": "ddp_fork"} if processes > 1 else {}
        fit(model, Fixed(rollout, processes), **parallel)
        kept = ("loss", "clip_fraction", "gradient_norm")
        return model.state_dict(), {k: v for k, v in model.metrics.items() if k.endswith(kept)}

    whole = train(1, 1)
    assert whole[1]["update/gradient_norm"] > 0.5
    for split in ((4, 1), (3, 2)):
        assert_close(train(*split), whole, atol=2e-6, rtol=1e-5)


def test_compiled_and_eager_weigh_processes_alike(traced_only):
    def train(compile):
        estimator = MonteCarlo(baseline=False)  # it leaves each process its own number of steps
        model = small_ppo(
            agent=LinearAgent(), estimator=estimator, value_loss=None, compile=compile
        )
        model.minibatch_size = 64
        fit(model, small_data(rollout_steps=32), devices=2, strategy="ddp_fork")
        return model.state_dict(), {k: v for k, v in model.metrics.items() if "time/" not in k}

    assert_close(train(True), train(False), atol=2e-5, rtol=1e-3)
