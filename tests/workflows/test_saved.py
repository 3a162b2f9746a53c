"""What is saved is what was trained, for each kind of agent and of data module.

``tests/language`` holds the same property for language models, which export to a folder.
"""

from functools import partial

import numpy as np
import pytest
import torch
from custom_agent import LinearAgent
from exported import runner
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import batches, small_data, small_ppo
from torch.testing import assert_close
from toy_envs import AnySpaces, Recall
from toy_games import TEAMS, Parts, Race
from user_parts import Cooling, NoisyLayers

from ppo_lightning import (
    PPO,
    ActorCritic,
    Attention,
    DampedActorCritic,
    PettingZooRollouts,
    SelfPlay,
    load_policy,
    warm_start,
)
from ppo_lightning.batch import unpack
from ppo_lightning.errors import PPOWarning
from ppo_lightning.spaces.teams import seats
from ppo_lightning.workflows.evaluate import evaluate
from ppo_lightning.workflows.export import export

SHORT = {"env_kwargs": {"max_episode_steps": 9}}
SMALL = partial(ActorCritic, hidden_sizes=[8])
GAME = partial(PettingZooRollouts, num_envs=2, rollout_steps=8, total_steps=64)


class Pictures(AnySpaces):
    def __init__(self):
        observed = Dict(image=Box(0, 255, (36, 36, 1), np.uint8), code=Discrete(2, start=5))
        super().__init__(observed, Dict(a=MultiDiscrete([2, 3]), b=Box(0, 0.1, (2,))))


KINDS = {
    "plain attributes, on workers": (
        partial(Cooling, hidden_sizes=[8]),
        partial(small_data, backend="async"),
    ),
    "batch norm, on a vector": (NoisyLayers, partial(small_data, backend="vector")),
    "damped and squashed, in tensors": (
        partial(DampedActorCritic, hidden_sizes=[8], observations=1, continuous_head="squashed"),
        partial(small_data, "ppo_lightning.envs.Pendulum", backend="tensor"),
    ),
    "beta, on TorchRL": (
        partial(SMALL, continuous_head="beta"),
        partial(small_data, "Pendulum-v1", backend="torchrl", **SHORT),
    ),
    "from nothing, under a wrapper": (
        LinearAgent,
        partial(
            small_data, wrappers=[{"class_path": "TimeLimit", "init_args": SHORT["env_kwargs"]}]
        ),
    ),
    "pictures": (partial(ActorCritic, hidden_sizes=[]), partial(small_data, Pictures)),
    "attention and masks": (partial(SMALL, memory=Attention(3)), partial(small_data, Recall)),
    "teams": (SMALL, partial(GAME, Parts, teams=TEAMS)),
    "self-play with memory": (
        partial(SMALL, memory="gru", sequence_length=4),
        partial(GAME, Race, opponents=SelfPlay()),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_loaded_evaluated_or_exported_policy_acts_as_the_live_one(kind):
    make_agent, make_data = KINDS[kind]
    model, data = small_ppo(agent=make_agent(), learning_rate=0.05), make_data()
    with torch.enable_grad():
        steps = batches(model, data)[-1].reshape(-1)
    model.trainer.save_checkpoint("saved.ckpt")
    live, observed = model.agent.eval(), unpack(steps["observation"], "observation")
    mask, state = steps.get("action_mask", None), torch.randn_like(live.initial_state(len(steps)))

    def decide(agent, seed=None):
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        decision = agent.eval().act(observed, mask, state, generator)
        return decision.action, decision.state

    started = small_ppo(agent=make_agent())
    warm_start(started, make_data(), "saved.ckpt")
    for saved in (load_policy("saved.ckpt"), PPO.load_from_checkpoint("saved.ckpt"), started):
        for seed in (None, 1):
            assert_close(decide(saved.agent, seed), decide(live, seed), rtol=0, atol=0)

    returns = evaluate("saved.ckpt", episodes=3, seed=5, sample=True)["returns"]
    assert returns == data.evaluate(live, 3, 5, sample=True)

    action, after = decide(live)
    expected, feed = action | {"next_recurrent_state": after}, observed | {"recurrent_state": state}
    team = None
    if len(model.spaces.teams) > 1:
        place = seats(model.spaces)["left"][0]
        team, rows = place.team.name, observed["team"] == place.number
        expected, feed = (
            {k: v[rows] for k, v in place.own(each).items()} for each in (action, feed)
        )
        mask = mask[rows, place.flags]
    for path in ("policy.onnx", "policy.pt2"):
        names = export("saved.ckpt", output=path, team=team)
        given = feed | {"action_mask": mask}
        outputs = runner(path)({name: given[name].numpy() for name in names["inputs"]})
        for name, values in outputs.items():
            np.testing.assert_allclose(values, expected[name], atol=1e-4)


def test_an_agent_that_is_built_again_for_pictures_loads():
    agent = ActorCritic(hidden_sizes=[4])
    batches(small_ppo(agent=agent), small_data(rollouts=1))
    model = small_ppo(agent=agent)
    with pytest.warns(PPOWarning, match="starts anew"):
        batches(model, small_data(Pictures, rollouts=1))
    model.trainer.save_checkpoint("saved.ckpt")
    assert agent.critic_tower is None  # as one that was made for pictures
    assert_close(load_policy("saved.ckpt").agent.state_dict(), agent.state_dict())
