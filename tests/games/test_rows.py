from functools import partial

import pettingzoo
import pytest
import torch
from helpers import collect, fit, small_ppo
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils.wrappers import MultiEpisodeEnv
from toy_games import TEAMS, Parts, Race, Shifts

from ppo_lightning import ActorCritic, GymRollouts, PettingZooRollouts, PPOError, PPOWarning


def data(game, steps=4, **settings):
    return PettingZooRollouts(game, **{"num_envs": 1, "rollout_steps": steps} | settings)


def real(batch, row, *keys):
    steps = batch[row][batch["valid"][row]]
    return [steps[key].flatten().tolist() for key in keys]


SEEN, NEXT = ("observation", "observation"), ("next_observation", "observation")


def test_a_players_step_runs_to_its_next_turn_and_the_loser_gets_its_loss():
    batch = collect(data(Race))
    keys = SEEN, "reward", NEXT, "terminated", "episode_return"
    a = [[0, 2], [2, 10], [2, 3], [False, True], [0, 12]]
    assert real(batch, 0, *keys) == [column * 2 for column in a]
    # What b earned before it had moved is in its return, and in no step.
    assert real(batch, 1, *keys) == [[1, 1], [-10, -10], [3, 3], [True, True], [-9, -9]]
    assert batch["observation", "agent_index"][:, 0].tolist() == [0, 1]


def test_a_rollout_that_ends_between_two_turns_keeps_the_open_move_for_the_next():
    batch = collect(data(Race, steps=1), rollouts=4)
    assert batch["valid"].tolist() == [[True] * 4, [False, True] * 2]
    assert batch["reward"][batch["valid"]].tolist() == [2, 10, 2, 10, -10, -10]


@settings(max_examples=10)
@given(st.integers(1, 7), st.integers(1, 3))
def test_however_rollouts_are_cut_each_move_is_one_step(steps, games):
    batch = collect(data(Race, steps, num_envs=games), rollouts=4)
    for row in range(2 * games):
        seen, rewards, starts = real(batch, row, SEEN, "reward", "is_init")
        cycle = [(1, -10, True)] if row % 2 else [(0, 2, True), (2, 10, False)]
        assert list(zip(seen, rewards, starts, strict=True)) == (cycle * 28)[: len(seen)]
        assert len(seen) == (2 * steps if row % 2 else 4 * steps)


@pytest.mark.parametrize("backend", ["sync", "async"])
def test_agents_leave_early_and_join_late(backend):
    rollouts = data(Shifts, 6, use_state=True, signals=["cost"], backend=backend, num_envs=2)
    batch = collect(rollouts)[3:]
    keys = "reward", "done", "terminated", NEXT, ("next_observation", "game_state")
    assert real(batch, 0, "reward", "done") == [[1, 2, 3, 4, 1, 2], [0, 0, 0, 1, 0, 0]]
    assert real(batch, 1, *keys) == [[1, 2] * 2, [0, 1] * 2, [0, 1] * 2, [1, 2] * 2, [10, 20] * 2]
    assert real(batch, 2, *keys) == [[4], [True], [False], [4], [40]]
    assert batch["episode_signals", "cost"].amax(1).tolist() == [4, 2, 1]


def test_a_row_that_stops_in_mid_episode_is_cut_and_padding_follows_only_an_ending():
    batch = collect(data("pettingzoo.classic.tictactoe_v3", 7, num_envs=8))
    valid = batch["valid"]
    before_filler = valid[:, :-1] & ~valid[:, 1:]
    assert batch["done"][:, :-1][before_filler].all() and not (valid[:, 1:] & ~valid[:, :-1]).any()
    assert not batch["terminated"][:, :-1][before_filler].all()
    assert batch["action_mask"].gather(2, batch["action"][..., None])[valid].all()


def test_steps_count_actions_and_returns_are_logged_for_each_agent():
    row = fit(small_ppo(), data(Shifts, 4, total_steps=1))[0]
    assert (row["env_steps"], row["episode/return"]) == (7, pytest.approx(17 / 3))
    assert [row[f"agent/{name}/return"] for name in Shifts.possible_agents] == [10, 3, 4]


def test_a_critics_memory_goes_on_from_a_rows_last_real_step():
    agent = ActorCritic(memory="gru", sequence_length=2)
    batch = collect(data(Shifts, 4), agent)
    with torch.no_grad():
        agent.annotate(batch)
    assert agent.local_state["critic_state"][1].equal(batch["critic_state"][1, 2])


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (partial(Shifts, "reset"), {}, r"reset must return \(observations, infos\)"),
        (partial(Shifts, "four"), {}, "step must return five dicts"),
        (partial(Shifts, "stays"), {}, "'early' is done, and still in the game's agents"),
        (partial(Shifts, "vanishes"), {}, "'early' is not done, and has left"),
        (partial(Shifts, "blind"), {}, "'all_day' is in the game, and has no observation"),
        (partial(Shifts, "nan"), {}, "gave nan in 'reward'"),
        (partial(Race, forgetful=True), {}, "must zero the mover's _cumulative_rewards"),
        (Race, {"use_state": True}, "needs the game's state_space"),
        (Parts, {}, "'left' and 'dial' cannot share a policy"),
        (Parts, {"teams": {"pair": TEAMS["pair"]}}, "must name 'dial' once"),
        (Parts, {"teams": {"all": "x*"}}, r"teams names 'x\*', and the agents are"),
        ("toy_envs.Counter", {}, "needs GymRollouts"),
        ("toy_games.Absent", {}, "cannot import 'toy_games.Absent'"),
        ("classic/tictactoe-v9", {}, r"nearest are \['classic/tictactoe-v3'"),
        ("tictactoe", {}, "neither a module nor an id"),
    ],
)
def test_a_game_or_a_setting_that_cannot_work_is_named(game, settings, message):
    with pytest.raises(PPOError, match=message):
        collect(data(game, **settings))


@pytest.mark.parametrize(
    ("name", "agents"),
    [("classic/tictactoe-v3", 2), ("classic/rps", 2), ("mpe/simple_spread_v4", 3), ("race", 2)],
)
def test_a_game_is_found_by_its_id_in_the_registry(name, agents, monkeypatch):
    monkeypatch.setitem(pettingzoo.aec_registry, "race", pettingzoo.EnvSpec("race", Race))
    assert collect(data(name))["valid"].any(1).tolist() == [True] * agents


def test_a_game_that_restarts_itself_gives_the_steps_and_the_returns_of_the_plain_one():
    plain, wrapped = data(Race, 9), data(lambda: MultiEpisodeEnv(Race(), 3), 9)
    keys = SEEN, NEXT, "reward", "done", "is_init", "valid", "episode_return"
    assert (collect(plain).select(*keys) == collect(wrapped).select(*keys)).all()
    agent = ActorCritic()
    agent.build(wrapped.spaces, critic=True)
    assert wrapped.evaluate(agent, 4, seed=0) == [1.5] * 4


def test_a_game_need_not_have_a_state_once_its_agents_have_terminated():
    batch = collect(data("sisl/multiwalker-v10", 150, use_state=True))
    assert batch["terminated"].any()


def test_a_state_that_is_gone_at_the_time_limit_is_the_one_before():
    class Closing(Shifts):
        def state(self):
            assert self.agents
            return super().state()

    with pytest.warns(PPOWarning, match="one step earlier"):
        batch = collect(data(Closing, use_state=True))
    assert real(batch, 0, ("next_observation", "game_state")) == [[10, 20, 30, 30]]


@pytest.mark.parametrize("game", [Race, tictactoe_v3, "pettingzoo.classic.tictactoe_v3"])
def test_gym_rollouts_points_a_game_to_its_own_data_module(game):
    with pytest.raises(PPOError, match="PettingZooRollouts"):
        collect(GymRollouts(game))


def test_a_zero_sum_game_with_no_opponents_is_reported():
    with pytest.warns(PPOWarning, match="returns add up to 0"):
        fit(small_ppo(), data(tictactoe_v3, 16, num_envs=2, total_steps=1))
