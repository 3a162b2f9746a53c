"""The weights that a run began with, where they are not those of the model's files."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ppo_lightning.language import weights
from ppo_lightning.language.frozen import CHECKSUM
from ppo_lightning.runtime import processes, shards

#: What precedes a weight's name in the state dict.
KEY = "start."


class Start:
    """Keeps them after a warm start or pretraining, for the reference. They are saved with it."""

    def __init__(self, agent: nn.Module) -> None:
        self.checksums: dict[str, int] = {}
        #: Empty unless the actor had changed before its first rollout.
        self.values: dict[str, Tensor] = {}
        agent.register_state_dict_post_hook(partial(Start.save, self))
        agent.register_load_state_dict_pre_hook(partial(Start.load, self))

    def note_loaded(self, agent: nn.Module) -> None:
        trained = {name: each for name, each in _actor(agent).items() if each.requires_grad}
        self.checksums = {name: weights.checksum(each) for name, each in trained.items()}
        self.values = {}

    def keep_if_changed(self, agent: nn.Module, thawed: Mapping[str, Tensor]) -> None:
        """``thawed`` has the loaded values of weights that were frozen then."""
        actor = _actor(agent)
        loaded = self.checksums | {
            name: weights.checksum(value.to(actor[name].dtype))
            for name, value in thawed.items()
            if name in actor
        }
        now = {name: weights.checksum(each) for name, each in actor.items() if name in loaded}
        # The others' new adapters have changed too, since they are given the first process's.
        has_changed = processes.gather(now != loaded)[0]
        self.values = {name: weights.copy_of(actor[name]) for name in now if has_changed}

    def restored(self, agent: nn.Module) -> AbstractContextManager[None]:
        return weights.swapped({agent.get_parameter(k): v for k, v in self.values.items()})

    def save(self, _: nn.Module, state: dict[str, Any], prefix: str, *__: Any) -> None:
        state.update({prefix + KEY + name: value for name, value in self.values.items()})

    def load(self, agent: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        if prefix + CHECKSUM in state:  # a whole state, and not only some weights
            self.values = {
                name: weights.copy_of(shards.like(each, state.pop(prefix + KEY + name)))
                for name, each in _actor(agent).items()
                if prefix + KEY + name in state
            }


def _actor(agent: nn.Module) -> dict[str, nn.Parameter]:
    return dict(agent.get_submodule("policy").named_parameters("policy"))
