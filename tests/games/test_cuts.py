"""Where a rollout stops a game's row, its episode goes on."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import batches, fit, small_ppo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from toy_games import Relay

from ppo_lightning import (
    GAE,
    ActorCritic,
    MonteCarlo,
    PettingZooRollouts,
    ScaleRewards,
    SelfPlay,
    Stream,
)
from ppo_lightning.batch import episode_ends

orders = st.text("ab", min_size=2, max_size=7).filter(lambda order: len(set(order)) == 2)


def rollouts(order, steps, count, agent):
    data = PettingZooRollouts(
        partial(Relay, order), num_envs=1, rollout_steps=steps, signals=["cost"]
    )
    agent.build(data.spaces, critic=True)
    collector = iter(data.start(agent.eval(), 0))
    try:
        with torch.no_grad():
            return [agent.annotate(next(collector)) for _ in range(count)]
    finally:
        data.stop()


def with_exact_values(batch, order):
    """With gamma 1, a state's value is the count of the player's moves that are left."""
    left = torch.tensor([[order[at:].count(name) for at in range(len(order) + 1)] for name in "ab"])
    for value, seen in (("old_value", "observation"), ("next_value", "next_observation")):
        batch[value] = left.gather(1, batch[seen, "observation"][..., 0].long()).float()
    return batch


@settings(max_examples=15, deadline=None)
@given(orders, st.integers(1, 6))
def test_a_game_that_is_cut_anywhere_has_the_returns_and_statistics_of_the_whole(order, steps):
    scale, endless, taken = ScaleRewards(), ScaleRewards(), torch.zeros(2, dtype=torch.long)
    stream = Stream(episodic=False)
    stream.name = "own"
    stream.value_head.build(1)
    moves = torch.tensor([[order.count(name)] for name in "ab"])
    for batch in rollouts(order, steps, 5, ActorCritic(hidden_sizes=[2])):
        batch, valid = with_exact_values(batch, order), batch["valid"]
        made = (taken[:, None] + torch.arange(steps)) % moves  # earlier in the episode
        taken += valid.sum(1)
        assert episode_ends(batch).equal(valid & (made == moves - 1))
        for key, each in (("episode_return", 1), (("episode_signals", "cost"), 2)):
            assert batch[key].equal(each * moves * episode_ends(batch).float())
        for estimator in (GAE(1, 0.5), MonteCarlo(1), MonteCarlo(1, baseline=False)):
            found = estimator(batch.clone())
            assert_close(
                found["value_target"][found["valid"]], (moves - made)[found["valid"]].float()
            )
        finishes = torch.arange(steps) + moves - made <= valid.sum(1, keepdim=True)
        assert found["valid"].equal(valid & finishes)

        batch["own"] = batch.select("reward")
        stream.annotate(batch, [torch.zeros(2, steps, 1)] * 2)
        stream.run(partial(endless, gamma=0.5), batch)
        scale(batch, 0.5)

    for found, periods in ((scale, moves[:, 0].tolist()), (endless, [99, 99])):
        rows = zip(taken.tolist(), periods, strict=True)
        so_far = [2 - 0.5 ** (step % period) for count, period in rows for step in range(count)]
        assert float(found.returns.variance) == pytest.approx(np.var(so_far), abs=1e-6)
        assert float(found.returns.mean) == pytest.approx(np.mean(so_far))


@pytest.mark.parametrize("order", ["aab", "abbbb"])
def test_memory_runs_on_across_a_cut(order):
    def seen(steps, count):
        torch.manual_seed(0)
        agent = ActorCritic(memory="gru", memory_size=3, sequence_length=2, value_head=None)
        batch = torch.cat(rollouts(order, steps, count, agent), 1)
        keys = batch.select("old_value", "next_value", "old_distribution", "actor_state")
        return [keys[row][batch["valid"][row]][:3].to_dict() for row in range(2)]

    assert_close(seen(2, 8), seen(16, 1))


@pytest.mark.parametrize("teams", [None, {"first": "a", "second": "b"}])
def test_an_open_move_keeps_the_probability_that_drew_it(teams):
    data = PettingZooRollouts(Relay, num_envs=1, rollout_steps=3, total_steps=6, teams=teams)
    model = small_ppo(learning_rate=0.01, update_epochs=5)
    first, second = batches(model, data)
    # The third move of b was open, and so lay in the padding of the rollout that chose it.
    assert not first["valid"][1, 2] and second["carried"].nonzero().tolist() == [[1, 0]]
    assert second["old_log_prob"][1, 0] == first["old_log_prob"][1, 2]
    assert model.metrics["policy/first_ratio_error"] < 1e-5


def test_each_step_has_its_own_record_where_opponents_make_most_of_the_moves():
    game, opponents = partial(Relay, "abbbbb" * 4), SelfPlay(fixed_share=1, earlier_share=0)
    data = PettingZooRollouts(
        game, num_envs=2, rollout_steps=4, total_steps=20, opponents=opponents
    )
    rows = fit(small_ppo(learning_rate=0.01), data)
    assert max(row["policy/first_ratio_error"] for row in rows) < 1e-5
