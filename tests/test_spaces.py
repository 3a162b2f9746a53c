from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)
from helpers import collect, fit, small_data, small_ppo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from toy_envs import AnySpaces, Side

from ppo_lightning import CNN, ActorCritic, Agent, Damped, Flatten, load_policy
from ppo_lightning.agents.numpy_actor import NumpyActor
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import Spaces

GRID = Box(0, 255, (5, 5, 3), np.uint8)
LEAVES = [
    Discrete(2, start=5),
    Discrete(1),
    MultiDiscrete([[2, 3], [4, 2]], start=[[0, -1], [3, 0]]),
    MultiBinary([2, 2]),
    Box(-1, 1, ()),
    Box(0.1, 0.3, (2, 3), np.float64),
    Box(-3, 3, (2,), np.int32),
    Box(-np.inf, np.inf, (2,)),
    GRID,
    Box(0, 1e4, (3, 4, 5)),
    Box(0, 1, (2,), bool),
    Box(5000, 5001, (2,), np.float64),
    MultiDiscrete([300, *[2] * 15]),
]
NAMES = ["reward", "done", "a.b", "a/b", "a", "b", "observation", "action", "keys", "", "1"]
KEYS = st.sampled_from([*NAMES, 1, None, (1, "a"), np.int64(7), *Side])
SPACES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(Dict)
        | st.lists(inner, min_size=1, max_size=2).map(Tuple)
    ),
    max_leaves=5,
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SPACES, SPACES)
def test_any_nested_spaces_train_and_load(observations, actions):
    model = small_ppo(update_epochs=1)
    for row in fit(model, small_data(partial(AnySpaces, observations, actions), rollout_steps=8)):
        assert row["policy/first_ratio_error"] < 1e-3
    model.trainer.save_checkpoint("saved.ckpt")
    policy = load_policy("saved.ckpt")
    assert all(
        actions.contains(policy.predict(observations.sample(), sample=s)) for s in (False, True)
    )


@given(
    leaves=st.lists(
        st.sampled_from([e for e in LEAVES if len(e.shape) < 3]), min_size=1, max_size=4
    ),
    actions=st.sampled_from([Discrete(3, start=-1), Box(-2, 5, (2, 2))]),
    sizes=st.sampled_from([[], [5, 3]]),
    normalize=st.booleans(),
)
@torch.no_grad()
def test_numpy_acts_as_torch_does_on_any_vectors_and_choices(leaves, actions, sizes, normalize):
    class Damping(ActorCritic):
        def make_encoder(self, entry):
            return super().make_encoder(entry) if entry.categorical else Damped(3)

    observations = Dict({**{f"seen{at}": each for at, each in enumerate(leaves)}, "a": LEAVES[0]})
    agent = Damping(hidden_sizes=sizes, normalize_observations=normalize, critic_only=["a"])
    batch = collect(small_data(partial(AnySpaces, observations, actions)), agent)
    agent.after_update(batch)
    torch.nn.init.normal_(agent.actor_output.weight)
    torch.nn.init.normal_(agent.actor_output.bias)
    state, seen = agent.initial_state(16), batch["observation"][0].numpy()
    fast, plain = (
        make(agent, 1, state, torch.Generator()) for make in (Damping.actor, Agent.actor)
    )
    assert isinstance(fast, NumpyActor)
    assert_close(fast(seen, None, None), plain(seen, None, None), rtol=1e-4, atol=1e-4)
    assert_close(fast.finish()[0].to_dict(), plain.finish()[0].to_dict(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("space", [Text(5), Sequence(Text(5)), Graph(Discrete(2), Text(5))])
def test_an_unusable_entry_is_named_and_can_be_dropped(space):
    make = partial(AnySpaces, Dict(outer=Dict(odd=space), x=Discrete(2)), Discrete(2))
    with pytest.raises(SettingError, match=r"--data.drop=\[outer/odd\]"):
        small_data(make).read_spaces()
    assert list(collect(small_data(make, drop=["outer"]))["observation"].keys()) == ["x"]


@pytest.mark.parametrize(
    ("shape", "channels"),
    [
        ((3, 40, 40), 3),
        ((40, 48, 1), 1),
        ((40, 40), 1),
        ((7, 7, 3), 3),
        ((5, 5, 8), 8),
        ((8, 5, 5), 8),
        ((4, 40, 40, 3), 12),
        ((2, 3, 7, 7), 6),
    ],
)
def test_images_get_a_cnn_and_stay_bytes(shape, channels):
    agent = ActorCritic()
    batch = collect(
        small_data(partial(AnySpaces, Box(0, 255, shape, np.uint8), Discrete(2))), agent
    )
    assert agent.actor_tower.encoders[0].network[0].in_channels == channels
    assert batch["observation"].numpy().dtype == np.uint8


def test_an_encoder_can_be_chosen_for_an_entry():
    agent = ActorCritic(encoders={"b": Flatten()})
    agent.build(Spaces.from_gymnasium(Dict(a=GRID, b=GRID), Discrete(2)), critic=False)
    assert [type(encoder) for encoder in agent.actor_tower.encoders] == [CNN, Flatten]


@pytest.mark.parametrize(
    "mask", [[1, 0, 1, 1, 0, 1, 1], {"a": ([1, 0], [1, 1, 0])}, {"a": [1, 0, 1, 1, 0], "c": [1, 1]}]
)
def test_masks_may_be_flat_or_nested(mask):
    spaces = Spaces.from_gymnasium(
        Discrete(2), Dict(a=MultiDiscrete([2, 3]), b=Box(0, 1), c=Discrete(2))
    )
    assert spaces.flatten_mask(mask).tolist() == [1, 0, 1, 1, 0, 1, 1]
    with pytest.raises(SettingError, match=r"3 flags.*7 choices"):
        spaces.flatten_mask([1, 1, 1])
