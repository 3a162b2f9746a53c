import copy

import pytest
import torch
from helpers import batches, fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from tensordict import TensorDict
from torch.testing import assert_close

from ppo_lightning import (
    TRPO,
    ActorCritic,
    ClipRewards,
    CriticReplay,
    MonteCarlo,
    ReuseRollouts,
    testing,
)
from ppo_lightning.errors import SettingError


class Doubling(torch.nn.Module):
    """A critic whose value is twice the observation."""

    sequence_length = 1

    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.tensor(2.0))

    def score(self, batch):
        return batch.set("value", self.slope * batch["observation"])


def steps(reward, observation=0.0, following=0.0, terminated=False):
    columns = {"observation": observation, "next_observation": following, "old_value": 0.0}
    columns |= {"terminated": terminated, "done": terminated}
    columns = {key: torch.tensor(value).expand_as(reward) for key, value in columns.items()}
    return TensorDict(columns | {"reward": reward}, reward.shape)


def given_to(replay, *rollouts):
    replay.bind_to("critic_replay", Doubling())
    for rollout in rollouts:
        replay.before_update(replay(rollout, 0.5))
    return replay


@pytest.mark.parametrize(
    ("following", "terminated", "error"), [(4.0, False, 6 - 1 - 4), (torch.nan, True, 6 - 1)]
)
def test_the_loss_is_the_squared_td_residual_and_its_target_passes_no_gradient(
    following, terminated, error
):
    rollout = steps(torch.ones(1, 1), 3.0, following, terminated)
    replay = given_to(CriticReplay(weight=0.25), rollout)
    loss = replay.loss(rollout[0])["loss"]
    loss.backward()
    assert loss.tolist() == [0.25 * error**2]
    assert replay.agent.slope.grad == 0.25 * 2 * error * 3


@given(st.integers(1, 3), st.lists(st.lists(st.booleans(), min_size=4, max_size=4), max_size=6))
def test_it_draws_each_of_the_latest_valid_steps_and_no_other(kept, masks):
    valid = torch.tensor([[True] * 4, *masks]).reshape(-1, 2, 2)
    rewards = 1.0 + torch.arange(valid.numel()).reshape(valid.shape)
    rollouts = [steps(each).set("valid", mask) for each, mask in zip(rewards, valid, strict=True)]
    replay = given_to(CriticReplay(kept, weight=1), *rollouts)
    torch.manual_seed(0)
    drawn = replay.loss(steps(torch.zeros(400)))["loss"].sqrt()
    assert set(drawn.tolist()) == set(rewards[valid][-4 * kept :].tolist())


def test_it_passes_the_check_for_transforms():
    testing.check_transform(CriticReplay(), small_data())


def test_it_keeps_each_step_once_with_the_reward_that_the_estimator_got():
    model = small_ppo(transforms=[CriticReplay(2), ClipRewards(0.5), ReuseRollouts(2)])
    played = batches(model, small_data(rollouts=2))
    kept = model.transforms[0].local_state
    assert kept["reward"].tolist() == [0.5] * 64
    assert_close(kept["observation"], torch.cat(played)["observation"].flatten(0, 1))


def test_alone_it_teaches_the_critic_the_value_of_an_endless_reward():
    model = small_ppo(transforms=[CriticReplay()], learning_rate=0.01, update_epochs=10)
    model.estimator.gamma, model.value_loss.weight = 0.5, torch.tensor(0.0)
    data = small_data(rollouts=12, env_kwargs={"max_episode_steps": 3})  # too short to fall
    assert_close(batches(model, data)[-1]["old_value"].mean(), torch.tensor(2.0), atol=0.1, rtol=0)


def test_its_draws_do_not_change_the_step_that_trpo_takes():
    agent, data, ends = ActorCritic(value_head=None), small_data(rollouts=1), []
    agent.build_for(data.spaces, critic=True)
    for transforms in ([], [CriticReplay(weight=1e3)]):
        model = TRPO(agent=copy.deepcopy(agent), transforms=transforms, update_epochs=1)
        model.seed = 0
        torch.manual_seed(3)
        fit(model, data)
        ends.append((model.metrics["trust_region/step_share"], model.agent.actor_output.weight))
    assert_close(*ends)


def test_it_needs_a_critic():
    estimator = MonteCarlo(baseline=False)
    with pytest.raises(SettingError, match="needs a critic"):
        fit(
            small_ppo(transforms=[CriticReplay()], value_loss=None, estimator=estimator),
            small_data(),
        )


def test_a_resume_with_other_sizes_starts_with_no_steps():
    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("a.ckpt"))
    fit(small_ppo(transforms=[CriticReplay()]), small_data(), [saving])
    model = small_ppo(transforms=[CriticReplay()])
    fit(model, small_data(rollouts=6, rollout_steps=8), ckpt_path="a.ckpt")
    assert model.transforms[0].local_state["reward"].sum() == 32  # a step earns 1
