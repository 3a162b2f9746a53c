import pytest
import torch
from helpers import batches, fit, small_data, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from ppo_lightning import GAE, PPO, TRPO, ActorCritic, Objective, PPOError, PPOWarning, Transform
from ppo_lightning.testing import check_estimator, check_transform


class Idle(Transform):
    def build(self, spaces):
        self.layer = nn.Linear(spaces.observation[0].size, 1)

    def forward(self, batch, gamma):
        return batch


class RewardModel(Idle):
    def loss(self, minibatch):
        return {"loss": (self.layer(minibatch["observation"])[..., 0] - minibatch["reward"]) ** 2}


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_a_transform_trains_through_its_loss_and_loads_again(algorithm):
    model = algorithm(transforms=[RewardModel()], learning_rate=0.05, update_epochs=30)
    assert fit(model, small_data(rollouts=3))[-1]["reward_model/loss"] < 0.05
    model.trainer.save_checkpoint("saved.ckpt")
    loaded = algorithm.load_from_checkpoint("saved.ckpt").transforms[0].layer
    assert loaded.bias == model.transforms[0].layer.bias
    assert loaded.bias.item() == pytest.approx(1, abs=0.2)


def test_one_that_is_added_in_mid_run_is_built_and_trains():
    def add(trainer, model):
        if trainer.current_epoch == 1:
            model.transforms.append(RewardModel())

    model = small_ppo(learning_rate=0.05, update_epochs=20)
    rows = fit(model, small_data(rollouts=3), [LambdaCallback(on_train_epoch_start=add)])
    assert rows[2]["reward_model/loss"] < rows[1]["reward_model/loss"] / 2


def test_weights_that_no_loss_reaches_are_reported():
    class Partly(RewardModel):
        def build(self, spaces):
            super().build(spaces)
            self.spare = nn.Parameter(torch.zeros(1))

    with pytest.warns(PPOWarning, match="Idle has weights and no loss"):
        fit(small_ppo(transforms=[Idle()]), small_data(rollouts=1))
    check_transform(RewardModel(), small_data())
    with pytest.raises(PPOError, match=r"does not reach \['spare'\]"):
        check_transform(Partly(), small_data())


class Waits(Idle):
    """It has an optimiser, and has not stepped it yet."""

    def before_training(self, env_steps):
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1)


class StepsByHand(Idle):
    def forward(self, batch, gamma):
        self.layer.bias += 0.1
        return batch


def test_a_transform_that_trains_itself_gets_no_warning(recwarn):
    fit(small_ppo(transforms=[Waits(), StepsByHand()], update_epochs=1), small_data(rollouts=1))
    assert not [each for each in recwarn if "has weights" in str(each.message)]


class KeepsItsOwn(GAE):
    def forward(self, batch):
        return super().forward(batch).set("own", batch["value_target"].clone())


class Staleness(Objective):
    def forward(self, batch):
        return {"loss": 0 * batch["value"], "gap": (batch["own"] - batch["value_target"]).abs()}


def test_an_estimators_own_keys_are_recomputed_and_callbacks_get_the_finished_batch():
    model = small_ppo(
        estimator=KeepsItsOwn(), recompute_advantages=True, extra_objectives={"stale": Staleness()}
    )
    (batch,) = batches(model, small_data(rollouts=1))
    assert model.metrics["stale/gap"] == 0
    assert batch["advantage"].std(False) == pytest.approx(1) and "own" in batch.keys()


def test_check_estimator_names_a_key_that_it_lacks_and_takes_it():
    class Weighted(GAE):
        def forward(self, batch):
            return super().forward(batch.set("reward", batch["reward"] * batch["share"]))

    with pytest.raises(PPOError, match=r"Weighted reads more than the check gives.*share"):
        check_estimator(Weighted())
    check_estimator(Weighted(), {"share": torch.ones(4, 16)})


def test_a_layer_that_a_method_would_hide_is_refused():
    with pytest.raises(PPOError, match=r"self.actor, which is a method"):
        ActorCritic().actor = nn.Linear(1, 1)
