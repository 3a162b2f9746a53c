"""Recording, cloning and distilling in games with many agents."""

import logging
from functools import partial

import numpy as np
import pytest
import torch
from helpers import batches, fit, small_ppo
from torch.testing import assert_close
from toy_games import TEAMS, Fold, Parts, Race, Relay, Shifts, Tag

from ppo_lightning import (
    ActorCritic,
    Cloning,
    Distillation,
    PettingZooRollouts,
    PPOError,
    ReferencePolicy,
    SelfPlay,
    load_policy,
)
from ppo_lightning.games.fixed import SavedPlayer
from ppo_lightning.spaces.teams import blank, seats
from ppo_lightning.workflows.evaluate import evaluate

APART = {"second": "b", "first": "a"}
ANIMALS = {"hunter": "fox", "prey": "hare"}
LEAVING = partial(Tag, (0, 2), ["done"], forced=False)


def data(game, **settings):
    return PettingZooRollouts(game, **{"num_envs": 2, "rollout_steps": 4} | settings)


def recorded(rollouts, games, agent=None):
    if agent is None:
        agent = ActorCritic(hidden_sizes=[])
        agent.build(rollouts.spaces, critic=True)
    returns = rollouts.record(agent.eval(), games, 0, "games.npz")
    return returns, {key: values.squeeze().tolist() for key, values in np.load("games.npz").items()}


def expert(rollouts, path="expert.ckpt", **settings):
    """Saved, with large random weights: its choices are firm, and differ from step to step."""
    model = small_ppo(agent=ActorCritic(hidden_sizes=[8], freeze_normalizer=True, **settings))
    fit(model, rollouts, max_epochs=1)
    with torch.no_grad():
        for weight in model.agent.actor_parameters():
            weight.normal_()
    model.trainer.save_checkpoint(path)
    return model.agent


def test_a_recording_has_each_agents_episodes_of_just_the_games_that_were_asked_for():
    returns, file = recorded(data(Shifts), 2)
    assert returns == pytest.approx([17 / 3] * 2)
    assert file["observations/agent_index"] == [0, 0, 0, 0, 1, 1, 2] * 2
    assert file["observations/observation"] == [0, 1, 2, 3, 0, 1, 3] * 2
    assert file["terminations"] == [0, 0, 0, 0, 0, 1, 0] * 2
    assert file["truncations"] == [0, 0, 0, 1, 0, 0, 1] * 2


def test_a_long_game_is_recorded_whole_wherever_rollouts_cut_it():
    _, file = recorded(data(partial(Relay, "aab" * 20)), 1)
    moves = [[at for at in range(60) if "aab"[at % 3] == name] for name in "ab"]
    assert file["observations/observation"] == moves[0] + moves[1]
    assert np.flatnonzero(file["terminations"]).tolist() == [39, 59]
    assert not any(file["truncations"])


def test_against_an_opponent_only_the_learners_own_episodes_are_recorded():
    returns, file = recorded(data(Race, opponents=SelfPlay()), 3)
    assert returns == [12, -9, 12] and file["observations/agent_index"] == [0, 0, 1, 0, 0]
    # The first copy's game as the fox, the second's as the hare, and the first's as the hare.
    returns, file = recorded(data(Tag, opponents=SelfPlay()), 3)
    assert returns == [6, 4, 3] and file["actions"] == [2] * 3 + [1] * 7
    assert file["action_masks"] == [[0, 0, 1]] * 3 + [[0, 1, 0]] * 7


def test_an_agent_that_never_moves_has_no_episode():
    agent, rollouts = ActorCritic(hidden_sizes=[]), data(Fold)
    agent.build(rollouts.spaces, critic=True)
    agent.actor_output.bias.data[0] = 99
    assert recorded(rollouts, 3, agent)[1]["observations/agent_index"] == [0] * 3


@pytest.mark.filterwarnings("ignore:This game's returns add up")
@pytest.mark.parametrize(
    ("game", "teams", "memory"),
    [(Parts, TEAMS, None), (Relay, None, "gru"), (LEAVING, ANIMALS, None)],
    ids=["parallel teams", "turns with memory", "batched teams"],
)
def test_a_clone_of_recorded_games_plays_them_again(game, teams, memory):
    rollouts = partial(data, game, teams=teams)
    _, file = recorded(rollouts(), 2, expert(rollouts()))
    cloning = Cloning("games.npz", pretrain_steps=40, pretrain_rate=0.02)
    agent = ActorCritic(hidden_sizes=[16], memory=memory, sequence_length=2, freeze_normalizer=True)
    model = small_ppo(agent=agent, transforms=[cloning], learning_rate=0)
    assert "cloning/loss" in fit(model, rollouts(), max_epochs=1)[0]
    _, again = recorded(rollouts(), 2, model.agent)
    team = np.array(file.get("observations/team", 0))
    for key in (key for key in file if key.startswith("actions")):
        own = team == list(teams).index(key.split("/")[1]) if teams else slice(None)
        assert np.array(again[key])[own] == pytest.approx(np.array(file[key])[own], abs=0.15)


def test_the_command_records_a_saved_game():
    expert(data(Race))
    assert evaluate("expert.ckpt", episodes=2, against="random", record="a.npz")["won"] == 0.5
    assert np.load("a.npz")["rewards"].tolist() == [2, 10, -10]


@pytest.mark.parametrize(
    ("taught", "teams"), [(None, None), (APART, None), (None, APART), (APART, {"x": "a", "y": "b"})]
)
def test_each_agent_is_taught_what_the_teacher_would_do_in_its_place(taught, teams):
    game = partial(Relay, "aabab")
    expert(data(game, teams=taught), memory="gru", sequence_length=2)
    model = small_ppo(transforms=[Distillation("expert.ckpt")], learning_rate=0, update_epochs=1)
    model.agent = ActorCritic(freeze_normalizer=True)
    rollouts = data(game, teams=teams, rollout_steps=2, num_envs=1, total_steps=12)
    batch, teacher = torch.cat(batches(model, rollouts), 1), load_policy("expert.ckpt")
    kls = torch.zeros(batch.shape)
    for row, (team, agent) in enumerate(teams.items() if teams else [("", "a"), ("", "b")]):
        prefix = team and f"{team}/"
        for at in batch["valid"][row].nonzero()[:, 0]:
            step = batch[row, at]
            seen = step["observation", f"{prefix}observation"].numpy()
            if step["is_init"]:
                teacher.reset()
            theirs = torch.tensor(teacher.action_probabilities(seen, agent=agent))
            teacher.predict(seen, agent=agent)
            own = (step["teams", team] if team else step)["old_distribution"]
            kls[row, at] = (theirs * (theirs.log() - own)).sum()
            target = step["distillation_targets"]
            assert_close((target[f"{prefix}distribution"] if team else target).exp(), theirs)
    expected = kls[:, -2:].sum() / batch["valid"][:, -2:].sum()
    assert model.metrics["distillation/kl"] == pytest.approx(float(expected), rel=1e-4)


def test_a_teacher_of_other_agents_is_refused():
    expert(data(Relay))
    with pytest.raises(PPOError, match=r"has played \['a', 'b'\], and not \['fox', 'hare'\]"):
        fit(small_ppo(transforms=[Distillation("expert.ckpt")]), data(Tag))


def imitating(game, teams, name, epochs=2, ckpt_path=None, precision="32-true", **settings):
    agent = ActorCritic(hidden_sizes=[4], memory="gru", memory_size=2, sequence_length=2)
    transforms = [Cloning("games.npz", 1, 1), Distillation("expert.ckpt"), ReferencePolicy()]
    model = small_ppo(agent=agent, transforms=transforms, update_epochs=1, **settings)
    rollouts = data(game, teams=teams, opponents=SelfPlay(copy_every=1))
    rows = fit(model, rollouts, ckpt_path=ckpt_path, max_epochs=epochs, precision=precision)
    model.trainer.save_checkpoint(name)
    return model, rows[-1]


@pytest.mark.parametrize(
    ("game", "teams"), [(Relay, APART), (LEAVING, ANIMALS)], ids=["turns", "batch"]
)
def test_all_three_with_teams_memory_and_self_play_resume_exactly(game, teams, caplog):
    recorded(
        data(game, teams=teams), 2, expert(data(game, teams=teams), memory="gru", sequence_length=2)
    )
    run = partial(imitating, game, teams, precision="bf16-mixed")
    whole, _ = run("whole.ckpt")
    run("half.ckpt", 1)
    with caplog.at_level(logging.INFO):
        resumed, _ = run("end.ckpt", 2, "half.ckpt")
    assert [line for line in caplog.messages if line.endswith("steps, exactly.")]
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_with_teams_they_compile_to_the_eager_losses(traced_only):
    recorded(data(Parts, teams=TEAMS), 2, expert(data(Parts, teams=TEAMS), shared=True))

    def train(compile):
        transforms = [Cloning("games.npz"), Distillation("expert.ckpt")]
        agent = ActorCritic(hidden_sizes=[2], shared=True)
        model = small_ppo(agent=agent, transforms=transforms, minibatch_size=24, compile=compile)
        (row,) = fit(model, data(Parts, teams=TEAMS), max_epochs=1)
        return row["cloning/loss"], row["distillation/loss"]

    assert train(True) == pytest.approx(train(False), rel=1e-4)


@pytest.mark.parametrize(
    ("saved", "teams"), [(APART, None), (None, APART), (APART, {"x": "a", "y": "b"})]
)
def test_a_saved_opponent_plays_each_agent_by_its_name(saved, teams):
    expert(data(Relay, teams=saved))
    policy, rollouts = load_policy("expert.ckpt"), data(Relay, teams=teams)
    player = SavedPlayer("expert.ckpt").join(rollouts.spaces, torch.device("cpu"))
    seen = torch.linspace(-9, 9, 12)[:, None]
    for name, (place, index) in seats(rollouts.spaces).items():
        entries = rollouts.spaces.observation
        rows = {entry.name: torch.tensor(np.stack([blank(entry)] * 12)) for entry in entries}
        rows |= place.named({"observation": seen, "agent_index": torch.full([12], index)})
        rows |= {"team": torch.full([12], place.number)} if teams else {}
        action = player.act(rows, None, player.initial_state(12), None).action
        expected = policy.predict_batch(seen.numpy(), agent=name)
        assert place.own(action)["action"].tolist() == expected.tolist()
    with pytest.raises(PPOError, match="trained on another game"):
        player.join(data(Tag).spaces, torch.device("cpu"))
