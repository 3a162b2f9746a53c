"""Filming a game's first episode."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ppo_lightning.games.making import GameMaker
from ppo_lightning.rollouts import video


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
    video.require_mp4(path)
    arguments = {**make.env_kwargs, "render_mode": "rgb_array"}
    return FilmMaker(make.env_id, arguments, first_index=make.first_index, path=path)
