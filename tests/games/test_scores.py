import warnings
from functools import partial

import pytest
import torch
from helpers import fit, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from toy_games import Choir, Duel, Fold, Payout, Race

from ppo_lightning import PettingZooRollouts, PPOWarning, SelfPlay
from ppo_lightning.games.scores import Scores

pytestmark = pytest.mark.filterwarnings("ignore:This game's returns add up")


def data(game, steps=4, **settings):
    settings = {"num_envs": 2, "rollout_steps": steps, "total_steps": 10**6} | settings
    return PettingZooRollouts(game, **settings)


def train(rollouts, epochs=1, callbacks=(), **settings):
    model = small_ppo(learning_rate=0, update_epochs=1, minibatch_size=10**6, compile=False)
    return model, fit(model, rollouts, callbacks, max_epochs=epochs, **settings)


@pytest.mark.parametrize(
    ("names", "games", "constant"),
    [
        ("ab", [], False),
        ("ab", [[1, 0], [0.5, 0.5], [0.1, 0.9]], True),
        ("ab", [[1, 1], [0, 0]], False),
        ("ab", [[1e4, 1e4], [1e4, 1e4 + 1]], False),
        ("abc", [[1, 1, -1], [0, 0, 0], [-1, -1, 1]], True),  # two against one
        ("aab", [[2, 0, -1], [-1, -3, 2]], True),  # and by a team's mean
        ("aab", [[1, 1, -2], [-2, -2, 4]], True),
        ("abc", [[0, 1, 0], [1, 1, 0], [0, 0, 1]], False),
    ],
)
def test_a_sum_over_agents_or_over_sides_may_be_constant(names, games, constant):
    scores = Scores(list(names))
    for game in games:
        scores.add_games([game])
    assert scores.sum_is_constant == constant


def test_a_policy_that_collapses_to_one_return_does_not_make_the_score_constant():
    scores = Scores(["a", "b"])
    for games in ([[5, 5]], [[0, 0]] * 200, [[0, 0]] * 200):
        scores.add_games(games)
    assert not scores.sum_is_constant


@pytest.mark.parametrize(
    ("game", "settings", "constant"),
    [
        (Fold, {}, True),
        (Duel, {}, True),
        (Choir, {}, False),
        (Fold, {"opponents": SelfPlay()}, False),
    ],
)
def test_the_score_is_constant_while_the_learner_plays_every_side(game, settings, constant):
    rollouts = data(game, **settings)
    train(rollouts)
    assert rollouts.score_is_constant == constant


def test_a_constant_sum_is_reported_once_the_games_are_too_many_for_chance():
    game = partial(Payout, [[1, 0], [0, 1]])
    with warnings.catch_warnings():
        warnings.simplefilter("error", PPOWarning)
        train(data(game))
    with pytest.warns(PPOWarning, match="add up to a constant"):
        train(data(game, 10))


def test_a_resume_remembers_that_the_sum_has_varied_and_a_new_model_does_not():
    game = partial(Payout, [[9, 9], *[[1, 0]] * 50])
    first, resumed = data(game), data(game)
    train(first)[0].trainer.save_checkpoint("saved.ckpt")
    assert train(resumed, 2, ckpt_path="saved.ckpt")[1][0]["agent/p0/return"] == 1.5
    assert not resumed.score_is_constant
    assert train(resumed)[1][0]["agent/p0/return"] == 2


def test_an_earlier_releases_returns_of_each_process_are_joined():
    scores = Scores(["a", "a", "b"])
    shares = [{"a": [1, 1, 0, 0], "b": [0, 1]}, {"a": [1, 1], "b": [0]}]
    scores.load_state_dict({"returns": shares})
    assert scores.sum_is_constant
    assert scores.metrics() == pytest.approx({"a/return": 2 / 3, "b/return": 1 / 3})


def test_every_agent_of_a_large_game_counts_in_its_means():
    game = partial(Payout, [list(range(150))])
    (row,) = train(data(game, 1, teams={"all": "p*"}, signals=["cost"]))[1]
    assert row["episode/return"] == row["episode/cost"] == row["team/all/return"] == 74.5


def test_a_rollout_counts_once_however_often_it_is_asked_about():
    def ask(trainer, model, batch, number):
        if trainer.current_epoch == 0:
            model.data.played(batch)

    _, rows = train(
        data(partial(Payout, [[0], [1]]), 1, num_envs=1),
        2,
        [LambdaCallback(on_train_batch_start=ask)],
    )
    assert [row["agent/p0/return"] for row in rows] == [0, 0.5]


def seen_by_each(rollouts, read, devices):
    save = LambdaCallback(
        on_train_epoch_end=lambda trainer, m: torch.save(read(m), f"{trainer.global_rank}.pt")
    )
    train(rollouts, 1, [save], devices=devices, strategy="ddp_fork" if devices > 1 else "auto")
    return [torch.load(f"{rank}.pt") for rank in range(devices)]


def test_two_processes_report_what_one_does_with_all_the_games():
    def game(index):  # each process alone sees one sum, and more games than a mean holds
        return Payout([[n * (index + 1), 7 * index - n * (index + 1)] for n in range(120)])

    def read(model):
        returns = {key: value for key, value in model.metrics.items() if key.endswith("return")}
        return returns, model.data.score_is_constant

    means = {"episode/return": 1.75, "agent/p0/return": 141.75, "agent/p1/return": -138.25}
    assert seen_by_each(data(game, 120), read, 1) == [(means, False)]
    assert seen_by_each(data(game, 120, num_envs=1), read, 2) == [(means, False)] * 2


def test_games_against_an_opponent_count_over_all_processes():
    def game(index):
        return Payout([[10 * index] * 2])

    # About 15 games in each process, which alone would be too few to report.
    rollouts = data(game, 8, num_envs=1, opponents=SelfPlay(fixed_share=1, earlier_share=0))
    assert seen_by_each(rollouts, lambda model: model.metrics["versus/fixed/return"], 2) == [5, 5]


def test_results_against_an_opponent_outlive_a_resume_that_restarts_the_episodes():
    opponents = SelfPlay(fixed_share=1, earlier_share=0)
    model, _ = train(data(Race, 20, opponents=opponents))
    model.trainer.save_checkpoint("saved.ckpt")
    _, rows = train(data(Race, 1, num_envs=1, opponents=opponents), 2, ckpt_path="saved.ckpt")
    assert "versus/fixed/return" in rows[0]
