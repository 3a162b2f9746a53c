"""Episode accounting, against a loop over single steps."""

import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from ppo_lightning.rollouts.episodes import EpisodeTotals

NUMBER = st.integers(-9, 9).map(float)
#: A step's reward, cost, level (NaN if it is not reported), and whether it ends the episode.
STEP = st.tuples(NUMBER, NUMBER, st.one_of(st.just(math.nan), NUMBER), st.booleans())


def by_hand(row):
    worked, total, length, cost, level = [], 0, 0, 0, math.nan
    for reward, paid, reported, done in row:
        total, length, cost = total + reward, length + 1, cost + paid
        level = level if math.isnan(reported) else reported
        worked.append([done * total, done * length, done * cost, level, -level])
        if done:
            total, length, cost, level = 0, 0, 0, math.nan
    return worked


@given(st.lists(st.lists(STEP, min_size=6, max_size=6), min_size=1, max_size=3), st.integers(1, 6))
def test_totals_and_latest_values_do_not_depend_on_where_rollouts_and_resumes_fall(rows, steps):
    state, found = EpisodeTotals().state_dict(), []
    for rollout in torch.tensor(rows).split(steps, 1):
        reward, cost, level, done = rollout.unbind(-1)
        info = {"cost": cost, "level": torch.stack([level, -level], -1)}
        batch = {"reward": reward, "done": done.bool(), "info": info}
        totals = EpisodeTotals(["level", "cost"], signals=["cost"])
        totals.load_state_dict(state)
        totals.add(batch)
        state = totals.state_dict()
        sums = batch["episode_return"], batch["episode_length"], batch["episode_signals"]["cost"]
        found.append(torch.cat([torch.stack(sums, -1), batch["info"]["level"]], -1))
    assert_close(torch.cat(found, 1), torch.tensor(list(map(by_hand, rows))), equal_nan=True)


def test_a_long_episodes_return_keeps_its_last_digits():
    totals = EpisodeTotals()
    for reward, done in [(2.0**24, False), *[(1.0, False)] * 3, (1.0, True)]:
        batch = {"reward": torch.tensor([[reward]]), "done": torch.tensor([[done]])}
        totals.add(batch)
    assert batch["episode_return"].item() == 2**24 + 4
