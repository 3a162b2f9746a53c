"""A stream reads its value from any kind of agent's critic."""

import pytest
import torch
from helpers import batches, small_data, small_ppo
from tiny_language import small_agent, small_prompts
from torch.testing import assert_close
from torchrl_modules import Actor, Critic

from ppo_lightning import GAE, Stream, TorchRLAgent, Transform, ValueLoss
from ppo_lightning.batch import valid_rows


class Toll(Transform):
    """Each step pays 1 or 5, by what was observed or by its place in the response."""

    def forward(self, batch, gamma):
        is_text = "valid" in batch.keys()
        is_dear = batch["is_init"] if is_text else batch["observation"][..., 1] > 0
        return batch.set(("toll", "reward"), 1 + 4 * is_dear.float())


KINDS = {
    "torchrl": lambda: (TorchRLAgent(Actor, Critic), small_data(rollouts=4)),
    "language": lambda: (small_agent(), small_prompts(3)),
    "shared trunk": lambda: (small_agent(shared=True), small_prompts(3)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_its_value_and_bootstraps_from_the_next_steps(kind):
    agent, data = KINDS[kind]()
    streams = {"toll": Stream(0, estimator=GAE(0))}
    model = small_ppo(agent=agent, transforms=[Toll()], streams=streams, update_epochs=8)
    model.learning_rate, model.value_loss = 0.01, ValueLoss(0)  # the trunk serves the stream alone
    last = batches(model, data)[-1]
    errors = valid_rows(last["toll", "old_value"] - last["toll", "reward"], last)
    assert errors.abs().mean() < 1  # a constant guess is out by about 2
    goes_on = ~last["done"][:, :-1] & last.get("valid", torch.ones_like(last["done"]))[:, :-1]
    own = last["toll"]
    assert_close(own["next_value"][:, :-1][goes_on], own["old_value"][:, 1:][goes_on])
