from functools import partial
from pathlib import Path

import gymnasium as gym
import minari
import numpy as np
import pytest
import torch
from batched_envs import Doors
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import cli, fit, small_data, small_ppo
from minari.data_collector import EpisodeBuffer
from toy_envs import AnySpaces

from ppo_lightning import ActorCritic, PPOError, Spaces
from ppo_lightning.imitation.demonstrations import read_demonstrations
from ppo_lightning.workflows.evaluate import evaluate

SPACES = Spaces.from_gymnasium(Box(-9, 9, (2,)), Discrete(3, start=1), mask_source="info")
CLEAN = {
    "observations": np.float32([[0, 1], [2, 3], [4, 5]]),
    "actions": np.array([1, 3, 2]),
    "terminations": np.array([False, True, False]),
}


def read(arrays, spaces=SPACES):
    np.savez("steps.npz", **{key: value for key, value in arrays.items() if value is not None})
    return read_demonstrations(["steps.npz"], spaces, in_order=True)


@pytest.mark.parametrize(
    "arrays",
    [
        {"obs": CLEAN["observations"].tolist(), "acts": [[1.0], [3], [2]], "dones": [0, 1, 0]},
        {"obs": CLEAN["observations"][:, None], "actions": [1, 3, 2], "episode_starts": [1, 0, 1]},
        CLEAN | {"terminations": None, "timeouts": [0, 1, 1], "notes": ["unread"]},
    ],
)
def test_other_libraries_habits_read_as_the_clean_file_does(arrays):
    clean = read(CLEAN)
    assert clean["is_init"].tolist() == [True, False, True] and clean["action_mask"].all()
    assert (read(arrays) == clean).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": [1, 0, 2]}, "row 1: 'action' holds 0, and its space has int64 from 1 to 3"),
        ({"actions": [1, 2, 2.5]}, "row 2: 'action' holds 2.5"),
        ({"observations": [[0, 1], [2, np.nan], [4, 5]]}, "row 1: 'observation' holds nan"),
        ({"observations": np.zeros((3, 4))}, r"row 0: 'observation' has shape \[4\], and needs"),
        ({"observations": np.zeros((4, 2))}, "row 3: 'observation' has 4 rows"),
        ({"observations": np.array([{}, {}, {}])}, "'observations' in steps.npz is not one array"),
        ({"observations": None}, "has no 'observations'"),
        ({"obs": np.zeros((3, 2))}, "has both 'observations' and 'obs'"),
        ({"action_masks": np.eye(3)}, "row 1: 'action' is 3, which that row's mask forbids"),
        ({"terminations": None}, "does not say where episodes end"),
        ({"actions": np.zeros(0)}, "has no step"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_entry_and_row(change, message):
    with pytest.raises(PPOError, match=message):
        read(CLEAN | change)


def test_an_action_may_pass_its_bounds_only_by_rounding():
    spaces = Spaces.from_gymnasium(Box(-9, 9, (2,)), Box(-0.3, 0.3, ()))
    assert len(read(CLEAN | {"actions": [0.3000001, -0.3, 0]}, spaces)) == 3
    with pytest.raises(PPOError, match=r"row 2: 'action' holds 0.31"):
        read(CLEAN | {"actions": [0.3, -0.3, 0.31]}, spaces)


@pytest.mark.parametrize("name", ["absent.npz", "text.npz", "absent/data-v0", "."])
def test_what_is_no_dataset_is_refused(name, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "store")
    Path("text.npz").write_text("observations")
    with pytest.raises(PPOError, match=r"as an .npz file|neither an .npz file nor a Minari"):
        read_demonstrations([name], SPACES, False)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_by_its_id_or_its_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observed, acted = Dict(a=Box(0, 9, (1,)), b=Tuple([Discrete(9)])), Discrete(2)
    episodes = [
        EpisodeBuffer(
            id=number,
            observations={"a": np.float32(seen)[:, None], "b": (np.array(seen),)},
            actions=np.array(seen[1:]) % 2,
            rewards=seen[1:],
            terminations=[False] * (len(seen) - 2) + [True],
            truncations=[False] * (len(seen) - 1),
            infos={},
        )
        for number, seen in enumerate([[0, 1, 2], [5, 6, 7, 8]])
    ]
    minari.create_dataset_from_buffers(
        "own/counting-v0", episodes, observation_space=observed, action_space=acted
    )
    for source in ("own/counting-v0", str(tmp_path / "own" / "counting-v0")):
        steps = read_demonstrations([source], Spaces.from_gymnasium(observed, acted), True)
        assert steps["observation", "b/0"].tolist() == [0, 1, 5, 6, 7]
        assert steps["action"].tolist() == [1, 0, 0, 1, 0]
        assert steps["is_init"].nonzero().flatten().tolist() == [0, 2]
    with pytest.raises(PPOError, match="episode 1, row 1: 'b/0' holds 6"):
        narrow = Spaces.from_gymnasium(Dict(b=Tuple([Discrete(6)])), acted)
        read_demonstrations(["own/counting-v0"], narrow, True)


def save_minari(observed, acted, observations, actions, infos, **settings):
    never = [False] * 2
    steps = {"rewards": [0, 0], "terminations": never, "truncations": never, "infos": infos}
    episode = EpisodeBuffer(id=0, observations=observations, actions=actions, **steps)
    minari.create_dataset_from_buffers(
        "own/two-v0", [episode], observation_space=observed, action_space=acted, **settings
    )
    return "own/two-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("place", ["info", "observation", "npz"])
def test_masks_that_nest_as_the_actions_do_are_kept(place, monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    acted = Dict(door=Discrete(3), free=Discrete(2), pair=Tuple([MultiDiscrete([2, 2])]))
    door, left = np.int8([[1, 1, 0], [0, 1, 1], [0, 0, 0]]), np.int8([[1, 0]] * 3)
    mask = {"door": door, "pair": ((left, 1 - left),)}
    actions = {
        "door": np.array([0, 2]),
        "free": np.array([1, 0]),
        "pair": (np.array([[0, 1]] * 2),),
    }
    observed, seen, infos = Dict(x=Discrete(3)), {"x": np.arange(3)}, {"action_mask": mask}
    spaces = Spaces.from_gymnasium(observed, acted, mask_source="info")
    if place == "observation":
        flags = Dict(door=MultiBinary(3), pair=Tuple([Tuple([MultiBinary(2)] * 2)]))
        observed, seen, infos = Dict(x=Discrete(3), action_mask=flags), seen | infos, {}
    if place == "npz":
        arrays = {f"actions/{key}": actions[key] for key in ("door", "free")}
        arrays |= {"actions/pair/0": actions["pair"][0], "observations/x": [0, 1], "done": [0, 1]}
        arrays |= {"action_masks/door": door[:2], "action_masks/pair/0": [[1, 0, 0, 1]] * 2}
        steps = read(arrays, spaces)
        with pytest.raises(PPOError, match=r"masks for \['dor'\]"):
            read(arrays | {"action_masks/dor": door[:2]}, spaces)
    else:
        source = save_minari(observed, acted, seen, actions, infos)
        steps = read_demonstrations([source], spaces, False)
    rest = [1, 1, 1, 0, 0, 1]
    assert steps["action_mask"].tolist() == [[1, 1, 0, *rest], [0, 1, 1, *rest]]


@pytest.mark.parametrize("jpeg", [True, False])
def test_values_that_jpeg_has_changed_are_reported(jpeg, monkeypatch, tmp_path, recwarn):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    observed, acted = Box(0, 255, (32, 32), np.uint8), Discrete(2)
    grids = np.random.default_rng(0).integers(6, size=(3, 32, 32), dtype=np.uint8)
    source = save_minari(observed, acted, grids, np.array([0, 1]), {}, jpeg_encoding=jpeg)
    steps = read_demonstrations([source], Spaces.from_gymnasium(observed, acted), False)
    changed = (steps["observation"].numpy() != grids[:2]).any()
    assert changed == any("as JPEG" in str(each.message) for each in recwarn) == jpeg


def test_recorded_episodes_replay_in_the_environment_and_change_no_return():
    model, short = small_ppo(), {"max_episode_steps": 70}
    fit(model, small_data("Pendulum-v1", rollouts=1, env_kwargs=short))
    model.trainer.save_checkpoint("saved.ckpt")
    assert cli("evaluate", "saved.ckpt", "--episodes=2", "--sample", "--record=played.npz") == 0
    file, env = np.load("played.npz"), gym.make("Pendulum-v1", **short)
    returns = evaluate("saved.ckpt", episodes=2, sample=True)["returns"]
    assert file["rewards"].reshape(2, 70).sum(1) == pytest.approx(returns)
    assert file["truncations"].nonzero()[0].tolist() == [69, 139]
    first, _ = env.reset(seed=0)
    replayed = [first, *(env.step(action)[0] for action in file["actions"][:69])]
    np.testing.assert_array_equal(file["observations"][:70], replayed)
    assert cli("evaluate", "saved.ckpt", "--record=played.csv") == 2


LARGE = partial(AnySpaces, Box(5e8, 5e8 + 1, (1,), np.float64), Discrete(2))


@pytest.mark.parametrize("env", [Doors, LARGE, "CartPole-v1"])
def test_every_back_end_records_what_can_be_read_again(env):
    data = small_data(env, **({"backend": "vector"} if isinstance(env, str) else {}))
    agent = ActorCritic()
    agent.build(data.spaces, critic=False)
    returns = data.record(agent, 3, 0, "played.npz", sample=True)
    steps = read_demonstrations(["played.npz"], data.spaces, True)
    rewards = np.split(np.load("played.npz")["rewards"], steps["is_init"].nonzero().flatten()[1:])
    assert [each.sum() for each in rewards] == pytest.approx(returns, abs=1e-4)
    if env is LARGE:
        assert np.load("played.npz")["observations"].min() >= 5e8
        assert steps["observation"].abs().max() <= 1 and len(torch.unique(steps["observation"])) > 1
