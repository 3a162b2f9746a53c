import pytest
import torch
from helpers import small_data
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import layer_norm, scaled_dot_product_attention
from torch.testing import assert_close
from toy_envs import Recall

from ppo_lightning import ActorCritic, Attention, Memory, PPOError
from ppo_lightning.testing import check_agent


class Sum(Memory):
    def build(self, inputs):
        self.size = self.state_size = inputs

    def step(self, features, state):
        return state + features


def attention(window):
    memory = Attention(window, size=5, heads=2)
    memory.build(3)
    return memory


def outputs(memory, features, is_init):
    return memory.read(features, memory(features, torch.zeros(1, memory.state_size), is_init))


@given(st.lists(st.booleans(), min_size=1, max_size=10), st.integers(1, 6))
def test_attention_reads_just_its_window_within_the_episode(starts, window):
    features = torch.randn(1, len(starts), 3, requires_grad=True)
    outputs(attention(window), features, torch.tensor([starts]))[0, -1].sum().backward()
    episode_start = max([0, *(step for step, start in enumerate(starts) if start)])
    first = max(episode_start, len(starts) - window)
    assert features.grad[0].any(-1).tolist() == [step >= first for step in range(len(starts))]


@torch.no_grad()
def test_attention_equals_torchs_own():
    memory, features = attention(4), torch.randn(1, 4, 3)
    past = layer_norm(features[0], [3])
    query = memory.content_query(past[-1]).reshape(2, 3)
    bias = memory.position_query(past[-1]).reshape(2, 5) @ memory.positions.flip(1) / 5**0.5
    attended = scaled_dot_product_attention(query[None], past[None], past[None], bias[None])
    expected = memory.output(torch.cat([past[-1], attended.flatten()])).tanh()
    assert_close(outputs(memory, features, torch.zeros(1, 4).bool())[0, -1], expected)


def test_a_users_memory_is_cleared_at_each_episodes_start():
    memory = Sum()
    memory.build(1)
    is_init = torch.tensor([[True, False, False, True, False]])
    assert outputs(memory, torch.ones(1, 5, 1), is_init).flatten().tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("memory", [Sum(), Attention(3)])
def test_an_agent_scores_as_it_acted(memory, shared):
    agent = ActorCritic(memory=memory, shared=shared, sequence_length=4)
    check_agent(agent, small_data(Recall, num_envs=16))  # the check's samples come in fewer steps


def test_a_memory_that_breaks_its_contract_is_named():
    class Pair(Sum):
        def step(self, features, state):
            return features, state

    with pytest.raises(PPOError, match=r"Pair.step must return one tensor, \[N, 64\]"):
        check_agent(ActorCritic(memory=Pair()), small_data())
    with pytest.raises(PPOError, match="memory_size is for lstm and gru"):
        ActorCritic(memory=Attention(), memory_size=128)
