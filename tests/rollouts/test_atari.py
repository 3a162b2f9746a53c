from functools import partial

import ale_py
import gymnasium as gym
import pytest
import torch
from helpers import collect

from ppo_lightning import CNN, ActorCritic, GymRollouts
from ppo_lightning.errors import PPOWarning
from ppo_lightning.storage.config_files import read_config


@pytest.mark.parametrize(
    ("overlay", "game"), [("atari", "ALE/SpaceInvaders-v5"), ("atari_envpool", "SpaceInvaders-v5")]
)
def test_a_lost_life_ends_the_episode_and_the_return_is_the_whole_games(overlay, game):
    settings = read_config("atari")["data"] | read_config(overlay)["data"]
    data = GymRollouts(**settings | {"env_id": game, "num_envs": 1, "rollout_steps": 1200})
    batch = collect(data, ActorCritic(encoders={"observation": CNN(4, [(2, 8, 8)])}))[0]
    end = int(batch["episode_length"].nonzero()[0])
    assert (
        batch["observation"].shape[1:] == (4, 84, 84) and batch["observation"].dtype == torch.uint8
    )
    assert batch["terminated"][: end + 1].sum() == 3
    assert batch["episode_length"][end] == end + 1
    assert batch["episode_return"][end] == batch["reward"][: end + 1].sum() >= 5


def test_ales_vector_environment_reports_the_raw_score():
    settings = read_config("atari")["data"] | read_config("atari_vector")["data"]
    settings |= {"env_id": "ALE/SpaceInvaders-v5", "num_envs": 1, "rollout_steps": 1000}
    agent = ActorCritic(encoders={"observation": CNN(4, [(2, 8, 8)])})
    batch = collect(GymRollouts(**settings), agent)[0]
    end = int(batch["episode_length"].nonzero()[0])
    assert batch["observation"].shape[1:] == (4, 84, 84) and batch["reward"].max() >= 5
    assert batch["episode_length"][end] == end + 1
    assert batch["episode_return"][end] == batch["reward"][: end + 1].sum()


def test_ales_clipping_trains_as_it_would_and_hides_no_score():
    def played(env):
        torch.manual_seed(0)
        agent = ActorCritic(encoders={"observation": CNN(4, [(2, 8, 8)])})
        return collect(GymRollouts(env, rollout_steps=130), agent)[0]

    gym.register_envs(ale_py)
    short = partial(gym.make_vec, "ALE/Assault-v5", 1, max_num_frames_per_episode=500)
    ours, raw = played(short()), played(short(reward_clipping=False))
    with pytest.warns(PPOWarning, match="ALE clips these rewards"):
        clipped = played(gym.vector.VectorWrapper(short()))
    assert ours["reward"].equal(clipped["reward"])
    assert ours["episode_return"].equal(raw["episode_return"])
    assert ours["episode_return"].sum() == 21 * clipped["episode_return"].sum() > 0
    with pytest.warns(PPOWarning, match="does not say how it was made"):
        GymRollouts(ale_py.AtariVectorEnv("assault", 1)).read_spaces()
