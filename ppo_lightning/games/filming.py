"""Filming a game's first episode."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torchrl.envs import Transform, TransformedEnv

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.games.batched import BatchedGames
from ppo_lightning.games.making import GameMaker
from ppo_lightning.rollouts import video
from ppo_lightning.spaces import Spaces


class Filmed:
    """Mixed into PettingZoo's wrapper for either kind of game."""

    env: Any
    writer: Any
    resets = 0

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.resets += 1
        return self._capture(self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> Any:
        return self._capture(self.env.step(action))

    def close(self) -> None:
        self.writer.close()
        self.env.close()

    def _capture(self, result: Any) -> Any:
        if self.resets == 1:
            video.add_frame(self.writer, self.env)
        return result


@dataclass(frozen=True)
class FilmMaker(GameMaker):
    path: Path = Path()

    def __call__(self, row: int = 0) -> Any:
        from pettingzoo import AECEnv
        from pettingzoo.utils import BaseParallelWrapper, BaseWrapper

        game = super().__call__(row)
        wrapper = BaseWrapper if isinstance(game, AECEnv) else BaseParallelWrapper
        film = type("Film", (Filmed, wrapper), {})(game)
        film.writer = video.open_writer(self.path, game)
        return film


def filmed(make: GameMaker, path: Path) -> GameMaker:
    return FilmMaker(make.env_id, drawing(make).env_kwargs, first_index=make.first_index, path=path)


def drawing(make: GameMaker) -> GameMaker:
    return replace(make, env_kwargs={**make.env_kwargs, "render_mode": "rgb_array"})


class FilmedGames(BatchedGames):
    """Films the first game of the first copy."""

    def __init__(self, env: Any, spaces: Spaces, render: Callable[[], Any], path: Path) -> None:
        super().__init__(env, spaces)
        self.film = Film(render, path)
        self.env = TransformedEnv(env, self.film)

    def close(self) -> None:
        self.film.writer.close()
        super().close()


class Film(Transform):
    """Only a transform sees a game's last step before the reset."""

    def __init__(self, render: Callable[[], Any], path: Path) -> None:
        super().__init__()
        self.camera = Camera(render)
        self.writer = video.open_writer(path, self.camera)
        self.has_begun = self.has_ended = False

    def _reset(self, given: Any, started: Any) -> Any:
        if not self.has_begun:
            self.has_begun = True
            video.add_frame(self.writer, self.camera)
        return started

    def _step(self, before: Any, after: Any) -> Any:
        if not self.has_ended:
            self.has_ended = bool(after["done"][0].any())
            video.add_frame(self.writer, self.camera)
        return after


class Camera:
    """Shows a batched game as one that draws a single picture."""

    def __init__(self, render: Callable[[], Any]) -> None:
        self.draw = render
        self.metadata: dict[str, Any] = {}

    def render(self) -> Any:
        try:
            drawn = self.draw()
        except Exception as error:
            raise SettingError(
                f"--video needs pictures, and the game could not draw one ({first_line(error)}). "
                "Mend its render, or leave out --video. VMAS needs OpenGL, and on a server xvfb-run"
            ) from error
        is_batch = isinstance(drawn, list) or getattr(drawn, "ndim", 3) == 4
        return drawn[0] if is_batch else drawn
