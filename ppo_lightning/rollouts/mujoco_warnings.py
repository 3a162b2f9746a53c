"""MuJoCo prints a warning for every copy of a model, and writes it to MUJOCO_LOG.TXT too."""

import functools
import importlib
import logging
import sys
from typing import Any

import gymnasium as gym


def send_to_logging(env_id: Any) -> None:
    """If this may be a MuJoCo task, and the program has no handler of its own."""
    spec = gym.registry.get(env_id) if isinstance(env_id, str) else None
    if "mujoco" in sys.modules or "mujoco" in str(getattr(spec, "entry_point", "")):
        mujoco = importlib.import_module("mujoco")
        if mujoco.get_mju_user_warning() is None:
            mujoco.set_mju_user_warning(lambda text: _log_once(text.partition(" Time = ")[0]))


@functools.cache
def _log_once(text: str) -> None:
    if (
        "'settotalmass' is deprecated" not in text
    ):  # in Gymnasium's own files, which users cannot fix
        logging.getLogger("mujoco").warning("MuJoCo: %s", text)
