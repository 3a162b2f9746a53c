"""A critic may have other layers than the actor."""

import pytest
import torch
from helpers import fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from toy_envs import Recall

from ppo_lightning import ActorCritic, DampedActorCritic, PPOError, warm_start

SIZES = st.lists(st.integers(1, 9), max_size=3)


def built(agent, env="CartPole-v1"):
    agent.build_for(small_data(env).spaces, critic=True)
    return agent


def kinds(tower):
    return [type(layer) for layer in tower.body]


@given(SIZES, st.none() | SIZES, st.booleans())
def test_the_critic_has_the_weights_that_its_settings_give(hidden, own, norm):
    agent = built(ActorCritic(hidden_sizes=hidden, critic_sizes=own, critic_layer_norm=norm))
    sizes = hidden if own is None else own
    linear = sum(
        (before + 1) * after for before, after in zip([4, *sizes], [*sizes, 1], strict=True)
    )
    assert sum(map(torch.numel, agent.critic_parameters())) == linear + norm * 2 * sum(sizes)
    assert kinds(agent.actor_tower) == [nn.Linear, nn.Tanh] * len(hidden)


def test_a_subclass_shapes_both_unless_the_critic_has_settings():
    class OneLayer(ActorCritic):
        def make_body(self, inputs):
            return nn.Sequential(nn.Linear(inputs, 3))

    assert kinds(built(OneLayer()).critic_tower) == [nn.Linear]
    agent = built(OneLayer(critic_sizes=[5], critic_activation="relu", critic_layer_norm=True))
    assert kinds(agent.actor_tower) == [nn.Linear]
    assert kinds(agent.critic_tower) == [nn.Linear, nn.LayerNorm, nn.ReLU]


def test_a_shared_critic_has_layers_only_for_its_own_entries():
    settings = {"shared": True, "critic_sizes": [5]}
    assert built(ActorCritic(critic_only=["secret"], **settings), Recall).critic_tower.size == 5
    with pytest.raises(PPOError, match=r"critic_sizes.*shared=false"):
        built(ActorCritic(**settings))


@pytest.mark.parametrize("setting", [{"critic_sizes": [0]}, {"critic_activation": "soft"}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(PPOError, match=next(iter(setting))):
        ActorCritic(**setting)


@pytest.mark.filterwarnings("error::ppo_lightning.PPOWarning")
def test_a_warm_start_takes_other_layers_only_with_a_new_critic():
    before, data = small_ppo(agent=ActorCritic(critic_sizes=[3])), small_data()
    fit(before, data)
    before.trainer.save_checkpoint("before.ckpt")
    model = small_ppo(agent=ActorCritic(critic_sizes=[5], critic_layer_norm=True))
    warm_start(model, data, "before.ckpt", reset_critic=True)
    assert torch.equal(model.agent.actor_output.weight, before.agent.actor_output.weight)
    with pytest.raises(PPOError, match="reset a critic"), pytest.warns(match="critic_sizes"):
        warm_start(model, data, "before.ckpt")


@pytest.mark.filterwarnings("error::ppo_lightning.PPOWarning")
def test_a_warm_start_compares_a_setting_that_one_run_left_at_its_default():
    def with_agent(**settings):
        return small_ppo(agent=DampedActorCritic(**settings))

    before, data = with_agent(activation="relu"), small_data()
    fit(before, data)
    before.trainer.save_checkpoint("before.ckpt")
    warm_start(with_agent(activation="relu", critic_layer_norm=False), data, "before.ckpt")
    with pytest.warns(match=r"\(activation, critic_activation\)"):
        warm_start(with_agent(critic_activation="relu"), data, "before.ckpt")
