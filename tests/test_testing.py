import pytest
from custom_agent import LinearAgent
from helpers import small_data
from toy_envs import Masked
from user_parts import ForgetsMask, Returns

from ppo_lightning import GAE, ClipLoss, ScaleRewards, testing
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
