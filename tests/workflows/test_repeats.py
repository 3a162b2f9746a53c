import gymnasium as gym
import numpy as np
from helpers import SMALL, cli


class Corridor(gym.Env):
    """Three steps that each pay 1, from a start that is fixed or random."""

    observation_space, action_space = gym.spaces.Box(0, 5), gym.spaces.Discrete(2)

    def __init__(self, spread=0):
        self.spread = spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(0, self.spread, 1).astype(np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + 1
        return self.place, 1.0, bool(self.place[0] >= 3), False, {}


gym.register("Corridor-v0", entry_point=Corridor)


def test_one_episode_played_many_times_is_counted_as_one(capsys):
    flags = ["--data.env_id=Corridor-v0", "--data.total_steps=1", "--report=false"]
    assert cli("fit", *SMALL, *flags, "--run_dir=run") == 0
    for flags, said in (
        ([], "over 1 episode, which came out the same all 10 times."),
        (["--sample"], "over 10 episodes."),
        (['--env_kwargs={"spread": 0.5}'], "over 10 episodes."),
    ):
        capsys.readouterr()
        assert cli("evaluate", "run", *flags) == 0
        assert said in capsys.readouterr().out
