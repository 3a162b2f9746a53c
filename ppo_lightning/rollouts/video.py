"""Filming an episode frame by frame, so that a long one takes no more memory than a short one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.making import Env, Scorekeeper, find_wrapper
from ppo_lightning.spaces.reading import as_array


class Film(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, path: Path) -> None:
        super().__init__(env)
        self.keeper = find_wrapper(env, Scorekeeper)
        self.game: int | None = None
        self.writer = open_writer(path, env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self.game = self.game or self.keeper.games
        self._capture()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._capture()
        return result

    def _capture(self) -> None:
        if self.keeper.games == self.game:
            add_frame(self.writer, self.env)

    def close(self) -> None:
        self.writer.close()
        super().close()


def open_writer(path: Path, env: Any) -> Any:
    import imageio

    path.parent.mkdir(parents=True, exist_ok=True)
    return imageio.get_writer(path, fps=env.metadata.get("render_fps", 30), macro_block_size=2)


def add_frame(writer: Any, env: Any) -> None:
    frame = env.render()
    if frame is None or isinstance(frame, str):
        raise SettingError(
            "--video needs pictures, and render gave none under render_mode='rgb_array'; make "
            "it return an array, or leave out --video"
        )
    writer.append_data(as_array(frame))


def require_mp4(path: Path) -> None:
    if path.suffix != ".mp4":
        raise SettingError(f"the video's name must end in .mp4, and is '{path.name}'")


def record_first_episode(path: Path) -> Any:
    require_mp4(path)
    wrapper: Callable[[Env], Env] = partial(Film, path=path)
    return wrapper
