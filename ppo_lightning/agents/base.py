from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.acting import Actor, Decision
from ppo_lightning.agents.passes import Passes, micro_batch_size
from ppo_lightning.agents.torch_actor import TorchActor
from ppo_lightning.batch import require_keys
from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.runtime.recorded import Described
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage.state.attributes import forget_start

if TYPE_CHECKING:
    from ppo_lightning.imitation.recordings import Recordings
    from ppo_lightning.imitation.teacher import Teacher


class Agent(nn.Module, Described):
    """Runs the networks: acts, annotates a rollout once, and scores each minibatch.

    It is made before any space is known, so networks are made in ``build``. It trains in eval
    mode, so that dropout and batch statistics cannot move the ratio. To change only the network,
    subclass ``ActorCritic`` instead.
    """

    #: The unit of a minibatch: 1 for steps, more for chunks of that many, None for whole rows.
    sequence_length: int | None = 1
    #: The spaces of its latest ``build``, and whether that made a critic.
    built_for: tuple[Spaces, bool] | None = None
    #: The width of ``features_for_values``, and of the ``critic_features`` that ``score`` adds.
    #: Streams need all three.
    critic_feature_count: int | None = None
    #: Why no update of it can be compiled, if none can.
    compile_obstacle: str | None = None
    #: Why it has no ``shard``, if it has none.
    sharding_obstacle: str | None = "only a language model can be sharded"

    def __init__(self) -> None:
        super().__init__()
        #: What belongs to this process's own environments. Checkpoints keep it by rank.
        self.local_state: dict[str, Tensor] = {}
        self._passes = Passes()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module | nn.Parameter) and callable(
            getattr(type(self), name, None)
        ):
            raise ContractError(
                f"{type(self).__name__} cannot keep a layer as self.{name}, which is a method "
                f"and would hide it; choose another name, such as {name}_network"
            )
        super().__setattr__(name, value)

    @abstractmethod
    def build(self, spaces: Spaces, *, critic: bool) -> None:
        """Make the networks; a critic only if asked for."""

    def build_for(self, spaces: Spaces, *, critic: bool) -> None:
        """``build``, and note it, so that a ``fit`` which follows keeps the weights."""
        self.build(spaces, critic=critic)
        self._note_built(spaces, critic)

    def shard(self, mesh: Any) -> None:
        """Split its weights among the processes of a ``DeviceMesh``: now, or as they are built."""
        raise NotImplementedError

    def _note_built(self, spaces: Spaces, critic: bool) -> None:
        forget_start(self)
        self.built_for = (spaces, critic)

    @abstractmethod
    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        """One step for ``B`` environments. Samples with ``generator``; with none, acts greedily."""

    @abstractmethod
    def annotate(self, batch: TensorDict) -> TensorDict:
        """Add ``old_log_prob`` (of the distribution that acted), ``old_value``, ``next_value``."""

    @abstractmethod
    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """The values of a rollout's observations and next observations, by the current weights."""

    @abstractmethod
    def score(self, batch: TensorDict) -> TensorDict:
        """Add ``log_prob``, ``entropy``, ``kl`` and, with a critic, ``value`` to a minibatch."""

    def score_policy(self, batch: TensorDict) -> TensorDict:
        """As ``score``, when no ``value`` is read. It may skip the critic."""
        return self.score(batch)

    @abstractmethod
    def critic_parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that only the value depends on."""

    def actor_parameters(self) -> Iterator[nn.Parameter]:
        critic = set(self.critic_parameters())
        return (parameter for parameter in self.parameters() if parameter not in critic)

    def forward(self, batch: TensorDict) -> TensorDict:
        """``score`` a copy of the minibatch, and add ``log_ratio``, 0 on invalid steps."""
        scored = self.score(batch.copy())
        keys = ["log_prob", "entropy", "kl"]
        if "old_value" in batch.keys():
            keys.append("value")
        require_keys(f"{type(self).__name__}.score", scored, keys, batch.batch_size)
        return with_log_ratio(scored, batch)

    def features_for_values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """As ``values``, but the features that they are read from. Only streams need it."""
        raise NotImplementedError

    def as_sample(self, action: dict[str, Tensor]) -> dict[str, Tensor]:
        """From actions that an environment took to the batch's. Only imitation needs it."""
        raise SettingError(f"{type(self).__name__} cannot score recorded actions; write as_sample")

    def read_recordings(self, sources: Sequence[str]) -> "Recordings | None":
        """For ``Cloning``, if its demonstrations are something else than recorded episodes."""
        return None

    def load_teacher(self, source: str) -> "Teacher | None":
        """For ``Distillation``, if its teacher cannot be asked step by step through ``act``."""
        return None

    @contextmanager
    def in_rollout(
        self, num_envs: int, steps: int, generator: torch.Generator | None
    ) -> Iterator[None]:
        """A collector acts inside it, for so many steps in a row."""
        yield

    @contextmanager
    def using_passes(self, passes: Passes) -> Iterator[None]:
        """Inside it, ``annotate`` and ``values`` may read a rollout through ``passes``."""
        before, self._passes = self._passes, passes
        try:
            yield
        finally:
            self._passes = before

    def before_training(self, env_steps: int) -> None:
        """Called before a fit's first rollout, after any warm start or pretraining."""

    def before_update(self, batch: TensorDict) -> None:
        """Called once a rollout, when it has its ``value_target``."""

    def serve(self, readers: Sequence[object]) -> None:
        """Learn which components will read the next batch, so as to skip what none needs."""

    def after_update(self, batch: TensorDict) -> None:
        """Move normalisers. Doing so earlier would make scoring disagree with acting."""

    def initial_state(self, num_envs: int) -> Tensor:
        """Recurrent state at an episode's start; ``[num_envs, 0]`` for an agent with no memory."""
        return torch.zeros(num_envs, 0, device=next(self.parameters()).device)

    def actor(self, steps: int, state: Tensor, generator: torch.Generator | None) -> Actor:
        """What a collector steps for one rollout. Override it with something cheaper than act."""
        return TorchActor(self, state, generator)

    def acting_copy(self) -> "Agent":
        """What another process is sent to act with. It builds one that is not built yet."""
        return self

    def acting_weights(self) -> dict[str, Any]:
        """What a copy in another process needs, to act as this agent does now."""
        return self.state_dict()

    def load_acting_weights(self, weights: dict[str, Any]) -> None:
        self.load_state_dict(weights)

    def policy_inputs(self, spaces: Spaces) -> list[str]:
        """The observation entries that ``act`` reads."""
        return [entry.name for entry in spaces.observation]

    def mask_axes(self) -> dict[str, list[str]]:
        """Action entries as they are drawn, each with the earlier ones that may index its mask."""
        return {}

    def source_digests(self) -> dict[str, str]:
        """A digest of each file that it was built from, such as a pretrained model, by name."""
        return {}

    def steps_per_pass(self, spaces: Spaces, samples: TensorDict) -> int:
        """About how many of a rollout's steps to score at once, outside the update."""
        return micro_batch_size(spaces.observation)

    def gains_from_compiling(self) -> bool:
        """Whether its update is mostly Python overhead, which is what compiling removes."""
        heavy = (nn.Conv2d, nn.RNNBase)
        small = sum(parameter.numel() for parameter in self.parameters()) < 500_000
        return small and not any(isinstance(module, heavy) for module in self.modules())

    def reset_exploration(self) -> None:
        """Put the exploration noise back to its initial size, for a warm start."""
        raise NotImplementedError(f"{type(self).__name__} has no exploration noise to reset")


def with_log_ratio(scored: TensorDict, batch: TensorDict) -> TensorDict:
    log_ratio, valid = scored["log_prob"] - batch["old_log_prob"], batch.get("valid", None)
    scored["log_ratio"] = log_ratio if valid is None else torch.where(valid, log_ratio, 0)
    return scored
