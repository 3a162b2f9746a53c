"""An agent that is built ahead of ``fit`` keeps its weights, or says that it will not."""

import pytest
from custom_agent import LinearAgent
from helpers import small_data

from ppo_lightning import PPO, ActorCritic, PPOWarning


@pytest.mark.parametrize(("make", "method"), [(ActorCritic, "build"), (LinearAgent, "build_for")])
def test_an_agent_that_is_built_ahead_keeps_its_weights(make, method):
    agent, data = make(), small_data()
    getattr(agent, method)(data.spaces, critic=True)
    before = set(agent.parameters())
    PPO(agent=agent).build(data)
    assert set(agent.parameters()) == before


def test_a_build_that_was_not_noted_is_repeated_with_a_warning():
    agent, data = LinearAgent(), small_data()
    agent.build(data.spaces, critic=True)
    with pytest.warns(PPOWarning, match="replaced weights.*build_for"):
        PPO(agent=agent).build(data)
