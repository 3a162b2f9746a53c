import math

import pytest
import torch
from helpers import fit, small_data, small_ppo
from torch.testing import assert_close
from toy_envs import Recall

from ppo_lightning import ActorCritic, DampedActorCritic, load_policy


@pytest.mark.parametrize("env", ["HalfCheetah-v5", "CartPole-v1", Recall])
def test_small_spaces_train_exactly_as_undamped(env):
    weights = []
    for kind in (ActorCritic, DampedActorCritic):
        model = small_ppo(agent=kind(initial_log_std=-0.7))
        fit(model, small_data(env))
        weights.append(model.agent.state_dict())
    assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(("least", "share"), [(0, 2 / 6), (0.25, 2 / 6), (0.5, 0.5), (1, 1)])
def test_a_large_body_starts_with_less_noise_and_returns_to_it(least, share):
    agent = DampedActorCritic(actions=2, least_noise=least, initial_log_std=-1)
    agent.build(small_data("HalfCheetah-v5").spaces, critic=True)
    (head,), expected = agent.heads.heads, torch.full([6], math.log(math.exp(-1) * share))
    assert_close(head.log_std.data, expected)
    head.log_std.data.zero_()
    agent.reset_exploration()
    assert_close(head.log_std.data, expected)


def test_a_long_vector_is_shrunk_in_the_saved_policy():
    settings = {"normalize_observations": False, "hidden_sizes": [8]}
    damped = small_ppo(agent=DampedActorCritic(observations=1, **settings))
    plain = small_ppo(agent=ActorCritic(**settings))
    for model in (damped, plain):
        fit(model, small_data("Pendulum-v1"))
    plain.agent.load_state_dict(damped.agent.state_dict())
    damped.trainer.save_checkpoint("damped.ckpt")
    plain.trainer.save_checkpoint("plain.ckpt")
    seen = torch.tensor([0.6, 0.8, 3.0]).numpy()
    action = load_policy("damped.ckpt").predict(seen)
    assert_close(action, load_policy("plain.ckpt").predict(seen / 3))
    assert abs(action - load_policy("plain.ckpt").predict(seen)) > 1e-4
