"""The environment that was asked for its spaces, kept for the run that follows."""

import weakref
from dataclasses import replace
from typing import Any

from ppo_lightning.rollouts.making import Env, EnvMaker, takes_index


class Spare:
    """Some simulators cannot be opened again once they are closed."""

    def __init__(self) -> None:
        self.envs: list[Env] = []
        self.settings: list[Any] = []
        self.index = 0
        weakref.finalize(self, _close, self.envs)

    def keep(self, make: EnvMaker) -> None:
        """Whatever reading the spaces has left in ``make.spare``."""
        self.envs[:], self.settings = make.spare, _settings(make)
        self.index = make.first_index

    def offered_to(self, make: EnvMaker) -> EnvMaker:
        renumbered = make.first_index != self.index and takes_index(make.env_id)
        if renumbered or list(map(id, _settings(make))) != list(map(id, self.settings)):
            self.close()
        return replace(make, spare=self.envs) if self.envs else make

    def close(self) -> None:
        _close(self.envs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spare, ()  # a copy of the data module makes its own environments


def _settings(make: EnvMaker) -> list[Any]:
    return [make.env_id, *make.env_kwargs, *make.env_kwargs.values(), *make.wrappers]


def _close(envs: list[Env]) -> None:
    while envs:
        envs.pop().close()
