import pytest
import torch
from custom_agent import LinearAgent
from helpers import collect, small_data
from toy_envs import Masked
from user_parts import ForgetsMask, Returns

from ppo_lightning import GAE, ActorCritic, ClipLoss, Gaussian, ScaleRewards, testing
from ppo_lightning.errors import ContractError


class MultipliesByMask(GAE):
    def forward(self, batch):
        return super().forward(batch.set("reward", batch["reward"] + 0 * batch["next_value"]))


class IgnoresDone(GAE):
    def forward(self, batch):
        return super().forward(batch.set("done", batch["done"] & False))


class DropsValues(ScaleRewards):
    def forward(self, batch, gamma):
        return batch.exclude("old_value")


@pytest.mark.parametrize(
    ("check", "good", "bad", "message"),
    [
        (
            testing.check_objective,
            ClipLoss(),
            Returns(lambda b: {"loss": b["kl"].mean()}),
            "invalid steps",
        ),
        (
            testing.check_objective,
            ClipLoss(),
            Returns(lambda b: {"loss": b["kl"].detach()}),
            "no gradient",
        ),
        (testing.check_estimator, GAE(), MultipliesByMask(), "torch.where"),
        (testing.check_estimator, GAE(), IgnoresDone(), "across 'done'"),
        (testing.check_transform, ScaleRewards(), DropsValues(), "old_value"),
    ],
)
def test_checks_tell_good_parts_from_bad(check, good, bad, message):
    check(good)
    with pytest.raises(ContractError, match=message):
        check(bad)


def test_the_agent_check_finds_a_dropped_mask():
    testing.check_agent(LinearAgent(), small_data())
    with pytest.raises(ContractError, match="scores differently"):
        testing.check_agent(ForgetsMask(), small_data(Masked))


class ByState(Gaussian):
    """Its deviation comes from the network, and is about 0.135 at first."""

    def __init__(self, entry):
        super().__init__(entry)
        self.input_size = 2 * self.size

    def forward(self, outputs, mask):
        mean, log_std = outputs.chunk(2, -1)
        return torch.cat([mean, log_std - 2], -1)


class SamplesWidely(ByState):
    def sample(self, distribution, generator):
        return super().sample(distribution + torch.tensor([0, 0.5]), generator)


def test_a_gaussian_samples_what_it_scores_and_the_check_finds_one_that_does_not():
    def agent(head):
        return type("Own", (ActorCritic,), {"make_head": lambda _, entry: head(entry)})()

    data = small_data("Pendulum-v1", rollout_steps=256)
    assert collect(data, agent(ByState))["action"].std() == pytest.approx(0.135, rel=0.1)
    testing.check_agent(agent(ByState), data)
    with pytest.raises(ContractError, match="does not sample from the distribution that it scores"):
        testing.check_agent(agent(SamplesWidely), data)
