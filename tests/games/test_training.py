import json
import logging
import runpy
from itertools import cycle
from pathlib import Path

import imageio
import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_run, checkpoint, cli, collect, fit, rows, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close
from toy_games import TEAMS, Choir, Fold, Parts, Race, Shifts

from ppo_lightning import (
    PPO,
    RND,
    ActorCritic,
    Constraint,
    NormalizedValue,
    PettingZooRollouts,
    PPOError,
    SelfPlay,
    Teams,
    load_policy,
)
from ppo_lightning.callbacks import PeriodicEvaluation

TICTACTOE = "pettingzoo.classic.tictactoe_v3"
SMALL = ["--data=PettingZooRollouts", "--data.num_envs=3", "--data.rollout_steps=8"]
SMALL += ["--model.update_epochs=1", "--model.minibatch_size=16", "--model.agent.hidden_sizes=[8]"]
SMALL += ["--seed_everything=1", "--report=false", "--data.total_steps=150"]
MEMORY = ["--model.agent.memory=gru", "--model.agent.sequence_length=4"]
LEAGUE = "--data.opponents={class_path: SelfPlay, init_args: {copy_every: 1, pool_size: 2}}"


def data(game, total_steps, **settings):
    settings = {"num_envs": 2, "rollout_steps": 16} | settings
    return PettingZooRollouts(game, total_steps=total_steps, **settings)


def test_teams_learn_their_own_parts_and_an_agent_knows_which_it_is():
    model = small_ppo(learning_rate=0.01, minibatch_size=48, update_epochs=4)
    found = fit(model, data(Parts, 1000, teams=TEAMS))
    assert found[-1]["team/pair/return"] > 0.8 and found[-1]["team/single/return"] > 0.4
    model.trainer.save_checkpoint("saved.ckpt")
    policy, mask = load_policy("saved.ckpt"), [1, 1, 0]
    assert [policy.predict(0, agent=name, action_mask=mask) for name in TEAMS["pair"]] == [0, 1]
    assert policy.predict_batch(np.tile([0, 1], (3, 1)), agent="dial").min() > 0.5
    with pytest.raises(PPOError, match="agent= one of"):
        policy.predict(0)
    assert_close(PPO.load_from_checkpoint("saved.ckpt").state_dict(), model.state_dict())

    assert cli("export", "saved.ckpt", "--output=pair.pt2") == 2
    assert cli("export", "saved.ckpt", "--output=pair.pt2", "--team=pair") == 0
    inputs = {"observation": torch.tensor([0, 0]), "agent_index": torch.tensor([0, 1])}
    inputs["action_mask"] = torch.tensor([mask] * 2).bool()
    assert torch.export.load("pair.pt2").module()(inputs)["action"].tolist() == [0, 1]


def test_an_agent_that_wins_without_a_move_has_that_return():
    with pytest.warns(UserWarning, match="add up to 0"):
        row = fit(small_ppo(learning_rate=0), data(Fold, 200))[-1]
    assert row["agent/a/return"] == -row["agent/b/return"] and abs(row["agent/b/return"]) < 0.5
    assert row["episode/return"] == 0


def test_a_copy_in_the_pool_keeps_none_of_the_learners_planned_noise():
    opponents = SelfPlay(fixed_share=0, earlier_share=1, copy_every=1)
    rollouts = data(Parts, 100, num_envs=3, teams=TEAMS, opponents=opponents)
    model = small_ppo(agent=ActorCritic(continuous_head="coloured"))
    assert "versus/earlier/return" in fit(model, rollouts)[-1]


def test_a_teams_normaliser_sees_only_its_own_rows_and_the_update_compiles(traced_only):
    def train(compile):
        single = ActorCritic(hidden_sizes=[4], value_head=NormalizedValue())
        agent = Teams(ActorCritic(hidden_sizes=[4]), {"single": single})
        model = small_ppo(agent=agent, compile=compile, minibatch_size=48)
        fit(model, data(Parts, 100, teams=TEAMS))
        return model

    compiled = train(True)
    assert compiled.update.description == "compiled step"
    assert_close(compiled.state_dict(), train(False).state_dict(), atol=1e-4, rtol=1e-3)
    moments = compiled.agent.members[1].normalizers[0].moments
    assert (moments.samples, moments.mean.tolist()) == (64, [0, 1])


def test_the_critic_reads_the_state_and_the_saved_policy_does_without():
    model = small_ppo(streams={"cost": Constraint(1)}, transforms=[RND(features=4)])
    assert (
        fit(model, data(Shifts, 100, use_state=True, signals=["cost"]))[-1]["cost/multiplier"] > 1
    )
    model.trainer.save_checkpoint("saved.ckpt")
    policy = load_policy("saved.ckpt")
    assert policy.predict([1.0], agent="late").shape == (1,)
    assert len({policy.value([1.0], agent="late", state=[state]) for state in (0.0, 20.0)}) == 2


def test_against_another_only_the_learners_steps_train_on_each_side_in_turn():
    batch = collect(
        data(
            Race, 1, num_envs=1, rollout_steps=4, opponents=SelfPlay(fixed_share=1, earlier_share=0)
        )
    )
    assert batch["valid"].sum(1).tolist() == [4, 2]  # of four games, two as each player
    assert batch["episode_return"].sum(1).tolist() == [24, -18]


class Hardest(SelfPlay):
    def chances(self, opponents):
        return (
            [float(opponent.kind == "earlier") for opponent in opponents]
            if opponents[2:]
            else [1, 0]
        )


def test_a_users_rule_picks_the_opponents_and_the_pool_is_bounded():
    rollouts = data(Race, 300, opponents=Hardest(pool_size=2, copy_every=1))
    found = fit(small_ppo(), rollouts)
    assert "versus/fixed/return" not in found[-1]
    assert found[-1]["versus/earlier/won"] == pytest.approx(0.5, abs=0.1)  # the first to move wins
    newest = [f"rollout {len(found) - back}" for back in (1, 2)]
    assert {opponent.name for opponent in rollouts.league.opponents[2:]} == set(newest)


@pytest.mark.parametrize(
    "flags",
    [
        [f"--data.env_id={TICTACTOE}", LEAGUE, *MEMORY],
        [f"--data.env_id={TICTACTOE}", LEAGUE, "--data.teams={x: player_1, o: player_2}"],
        ["--data.env_id=mpe2.simple_spread_v4", "--data.backend=async", "--data.use_state=true"],
    ],
    ids=["memory", "teams", "workers"],
)
def test_a_resume_is_exact(flags, caplog):
    assert cli("fit", *SMALL, *flags, "--run_dir=whole") == 0
    assert cli("fit", *SMALL, *flags, "--run_dir=parts", "--trainer.max_epochs=2") == 0
    with caplog.at_level(logging.INFO):
        assert cli("fit", "--run_dir=parts", "--resume=auto", "--trainer.max_epochs=-1") == 0
    assert [line for line in caplog.messages if line.endswith("steps, exactly.")]
    assert_same_run("whole", "parts")
    assert max(float(row["policy/first_ratio_error"]) for row in rows("whole")) < 1e-4


def test_two_processes_keep_equal_weights():
    keep = LambdaCallback(
        on_train_end=lambda t, m: torch.save(m.state_dict(), f"{t.global_rank}.pt")
    )
    save = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint("saved.ckpt")
    )
    rollouts = data(TICTACTOE, 200, opponents=SelfPlay(copy_every=1))
    fit(small_ppo(), rollouts, [keep, save], devices=2, strategy="ddp_fork")
    assert_close(torch.load("0.pt"), torch.load("1.pt"), rtol=0, atol=0)


def test_evaluation_plays_a_fixed_opponent_or_another_run_and_films(capsys):
    flags = ["--data.env_id=toy_games.Race", "--data.opponents=SelfPlay"]
    flags += ["--data.opponents.fixed_share=0.7", "--data.total_steps=200"]
    assert cli("fit", *SMALL, *flags, "--run_dir=race") == 0
    (saving,) = (v for k, v in checkpoint("race")["callbacks"].items() if "RunCheckpoints" in k)
    assert saving["best_key"] == "versus/fixed/return" and saving["best_return"] > 0
    capsys.readouterr()
    assert cli("evaluate", "race", "--episodes=4", "--against=race", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["returns"], result["won"], result["lost"]) == ([12, -9] * 2, 0.5, 0.5)

    assert cli("fit", *SMALL, f"--data.env_id={TICTACTOE}", LEAGUE, "--run_dir=board") == 0
    assert cli("evaluate", "board", "--against=race") == 2
    small = "--env_kwargs.screen_height=96"
    assert cli("evaluate", "board", "--episodes=2", "--video=game.mp4", small) == 0
    assert 6 <= len(imageio.mimread("game.mp4")) <= 12 and Path("game.mp4").stat().st_size


def test_vmas_rows_are_its_agents_and_its_time_limit_truncates():
    rollouts = data(
        "vmas:navigation", 60, rollout_steps=5, env_kwargs={"n_agents": 3, "max_steps": 4}
    )
    batch = collect(rollouts)
    assert batch["observation", "agent_index"][:, 0].tolist() == [0, 1, 2] * 2
    assert batch["done"][:, 3].all() and not batch["terminated"].any()
    assert_close(batch["episode_return"][:, 3], batch["reward"][:, :4].sum(1))
    seen, following = batch["observation", "observation"], batch["next_observation", "observation"]
    assert following[:, :3].equal(seen[:, 1:4]) and not following[:, 3].equal(seen[:, 4])
    model = small_ppo()
    assert fit(model, rollouts)[-1]["env_steps"] == 60
    assert len(rollouts.evaluate(model.agent, 3, 0)) == 3


def test_evaluating_vmas_leaves_its_training_as_it_was():
    def starts(callbacks):
        seen = []
        keep = LambdaCallback(on_train_batch_end=lambda *given: seen.append(given[3]))
        limit = {"n_agents": 2, "max_steps": 2}
        rollouts = data("vmas:navigation", 16, num_envs=1, rollout_steps=2, env_kwargs=limit)
        fit(small_ppo(), rollouts, [keep, *callbacks])
        return torch.stack([batch["observation", "observation"][0, 0] for batch in seen])

    undisturbed = starts([])
    assert len(undisturbed.unique(dim=0)) == 4
    assert starts([PeriodicEvaluation(4, episodes=1)]).equal(undisturbed)


def test_the_state_of_a_game_that_has_none_is_all_that_its_agents_observe():
    batch = collect(data("vmas:navigation", 1, env_kwargs={"n_agents": 2}, use_state=True))
    for when in ("observation", "next_observation"):
        seen, state = batch[when, "observation"], batch[when, "game_state"]
        assert state[2].equal(torch.cat([seen[2], seen[3]], -1)) and state[3].equal(state[2])


def test_vmas_agents_that_differ_train_in_teams():
    teams, limit = {"hunters": "adversary*", "prey": "agent*"}, {"env_kwargs": {"max_steps": 3}}
    rollouts = data("vmas:simple_tag", 1, rollout_steps=4, teams=teams, use_state=True, **limit)
    row = fit(small_ppo(), rollouts)[0]
    assert row["policy/first_ratio_error"] < 1e-4 and {
        "team/hunters/return",
        "team/prey/return",
    } < set(row)


def test_a_person_can_play_the_shipped_configs_policy(monkeypatch, capsys):
    short = ["--data.num_envs=2", "--data.total_steps=1", "--report=false"]
    assert cli("fit", "--config=tictactoe", *short, "--run_dir=run") == 0
    typed = cycle(["", "X", *"123456789"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    monkeypatch.setattr("sys.argv", ["play", "run", "second"])
    runpy.run_path(str(ROOT / "examples/games/play_tictactoe.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "free cell" in printed and printed.endswith(("You win.\n", "A draw.\n", "You lose.\n"))


def test_a_torchrl_game_brings_its_masks_its_state_and_one_reward_for_all():
    batch = collect(data(Choir, 1, use_state=True))
    assert [set(row.tolist()) for row in batch["action"]] == [{0, 2}, {1, 2}] * 2
    sung = (batch["action"] < 2).unflatten(0, (2, 2)).sum(1)
    assert batch["reward"].equal(sung.repeat_interleave(2, 0).float())
    assert batch["next_observation", "game_state"][0, :4, 0].tolist() == [-1, -2, -1, -2]
