"""The reference is the model that the run began with, and is loaded only if it is read."""

from pathlib import Path

import pytest
import torch
from helpers import batches, fit, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from tiny_language import small_agent, small_prompts
from torch.testing import assert_close

from ppo_lightning import PPO, TRPO, ClipLoss, Cloning, ReferenceKL, load_policy, warm_start
from ppo_lightning.language.reference import may_read_reference


@pytest.mark.parametrize("stock", [PPO, TRPO, ClipLoss])
def test_a_subclass_may_read_the_reference_unless_it_says_otherwise(stock):
    class Own(stock):
        pass

    class Declining(stock):
        needs_reference = False

    assert [may_read_reference(each()) for each in (stock, Own, Declining)] == [False, True, False]


def near_its_start(settings, *others):
    agent = small_agent(**settings)
    return small_ppo(agent=agent, transforms=[ReferenceKL(), *others], learning_rate=0.02)


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}], ids=["in full", "LoRA"])
@pytest.mark.parametrize("how", ["warm start", "pretraining"])
def test_the_reference_has_the_weights_of_the_first_rollout_also_after_a_resume(how, settings):
    Path("said.csv").write_text("prompt,response\nso,bad")
    earlier = near_its_start(settings)
    fit(earlier, small_prompts(1), max_epochs=1)
    earlier.trainer.save_checkpoint("earlier.ckpt")
    assert not any(".start." in name for name in earlier.state_dict())

    def make():
        cloning = [Cloning("said.csv", 0, 2, 0.05)] if how == "pretraining" else []
        return near_its_start(settings, *cloning)

    model, data = make(), small_prompts(1)
    if how == "warm start":
        warm_start(model, data, "earlier.ckpt")
    first, second, *_ = batches(model, data)
    assert_close(first["reference_log_prob"], first["old_log_prob"], atol=1e-5, rtol=0)
    assert (second["reference_log_prob"] - second["old_log_prob"]).abs().max() > 0.01
    model.trainer.save_checkpoint("later.ckpt")
    assert load_policy("later.ckpt").predict("so") is not None

    resumed, scored = make(), []

    @torch.no_grad()
    def score(*_):
        scored.append(resumed.agent.annotate(first.exclude("reference_log_prob")))

    fit(resumed, small_prompts(3), [LambdaCallback(on_train_end=score)], "later.ckpt")
    assert_close(scored[0]["reference_log_prob"], first["old_log_prob"], atol=1e-5, rtol=0)
