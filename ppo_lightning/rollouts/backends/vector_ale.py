"""ALE's vector environment, which by default gives no reward but the clipped one."""

import sys
from typing import Any

import gymnasium as gym

from ppo_lightning.errors import SettingError, warn


def unclipped_twin(env: Any) -> Any:
    """If ``env`` is ALE's and clips, the same without clipping. None if there can be none."""
    ale = env.unwrapped
    kind: Any = getattr(sys.modules.get("ale_py.vector_env"), "AtariVectorEnv", ())
    if not isinstance(ale, kind):
        return None
    if ale.spec is None:
        warn(
            "ALE clips rewards unless it is made with reward_clipping=False, and then "
            "episode/return is not the game's score. This one does not say how it was made; one "
            "from gym.make_vec does, and gives the score."
        )
        return None
    settings = ale.spec.kwargs
    if settings.get("life_loss_info"):
        raise SettingError("life_loss_info reports endings that no reset follows; leave it out")
    if settings.get("episodic_life"):
        warn("With episodic_life, episode/return is one life's score, and not the game's score.")
    if not settings.get("reward_clipping", True):
        return None
    if env is not ale:
        warn(
            "ALE clips these rewards, so episode/return is not the game's score. Make it with "
            "reward_clipping=False; the transform ClipRewards clips for training alone."
        )
        return None
    return gym.make_vec(ale.spec, reward_clipping=False)
