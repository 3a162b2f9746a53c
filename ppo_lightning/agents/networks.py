"""The settings of the built-in agent, and the networks that they describe."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from torch import nn

from ppo_lightning.agents.action_heads import ActionHeads
from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.continuous_heads import Beta, ColouredGaussian, Gaussian, SquashedGaussian
from ppo_lightning.agents.dependent_heads import DependentHeads
from ppo_lightning.agents.encoders import CNN, Encoder, default_encoder
from ppo_lightning.agents.grouped import GroupedCategorical, needs_groups
from ppo_lightning.agents.heads import Categorical, Head
from ppo_lightning.agents.memory import Memory
from ppo_lightning.agents.mlp import ACTIVATIONS, Activation, mlp
from ppo_lightning.agents.normalizer import SMALLEST_PICTURE, Normalizer, image_sides
from ppo_lightning.agents.pointer import Pointer
from ppo_lightning.agents.set_encoders import default_set_encoder
from ppo_lightning.agents.set_normalizer import SetNormalizer
from ppo_lightning.agents.tower import MemoryChoice, Tower
from ppo_lightning.agents.value_heads import NormalizedValue, ValueHead
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.runtime.capacity import require_memory
from ppo_lightning.spaces import Entry, PickEntry, SetEntry, Spaces, require_entries


class ActorCriticNetworks(Agent):
    """Builds an actor and a critic that fit the spaces.

    Args:
        hidden_sizes: The widths of the layers after the encoders.
        activation: Their activation.
        critic_sizes: The critic's widths, where they differ from ``hidden_sizes``.
        critic_activation: The critic's activation, where it differs.
        critic_layer_norm: Put a LayerNorm before each of the critic's activations.
        initial_log_std: A Gaussian head's log deviation at the start.
        orthogonal_init: Orthogonal weights, with a small last layer so actions start near uniform.
        normalize_observations: Standardise ``Box`` entries by running statistics, saved with the
            policy.
        freeze_normalizer: Keep those statistics as they are, as a warm start may want.
        shared: The critic reads the actor's features. By default only where there are pictures.
        continuous_head: The distribution for ``Box`` actions.
        rescale_actions: A Gaussian sample of -1 to 1 spans the action's bounds.
        memory: A layer after the hidden ones that remembers: lstm, gru, or a Memory such as
            Attention.
        memory_size: The width of an lstm or a gru.
        sequence_length: With memory, the steps that a gradient flows back through.
        encoders: An encoder for an observation entry, by name, instead of the default.
        critic_only: Observation entries that the actor, and so the saved policy, does not get.
        value_head: How the value is represented and fitted. The default learns returns of any
            size. None gives one linear output, as in the PPO paper.
        action_order: Entries of a ``Dict`` action that are drawn in this order, each knowing the
            earlier ones. Any others come last, and know all of these.
    """

    memory: MemoryChoice
    _value_head: ValueHead | None

    def __init__(
        self,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        activation: Activation = "tanh",
        critic_sizes: Sequence[int] | None = None,
        critic_activation: Activation | None = None,
        critic_layer_norm: bool = False,
        initial_log_std: float = 0.0,
        orthogonal_init: bool = True,
        normalize_observations: bool = True,
        freeze_normalizer: bool = False,
        shared: bool | None = None,
        continuous_head: Literal["gaussian", "coloured", "squashed", "beta"] = "gaussian",
        rescale_actions: bool = True,
        memory: Literal["lstm", "gru"] | Memory | None = None,
        memory_size: int = 64,
        sequence_length: int = 16,
        encoders: dict[str, Encoder] | None = None,
        critic_only: Sequence[str] = (),
        value_head: ValueHead | None = NormalizedValue(),
        action_order: Sequence[str] = (),
    ) -> None:
        super().__init__()
        for size in hidden_sizes:
            require_range("hidden_sizes", size, 1)
        for size in critic_sizes or ():
            require_range("critic_sizes", size, 1)
        require_range("initial_log_std", initial_log_std, -20, 20)
        require_range("memory_size", memory_size, 1)
        require_range("sequence_length", sequence_length, 2 if memory else 1)
        _require_choice("activation", activation, list(ACTIVATIONS))
        _require_choice("critic_activation", critic_activation, [*ACTIVATIONS, None])
        _require_choice(
            "continuous_head", continuous_head, ["gaussian", "coloured", "squashed", "beta"]
        )
        if not isinstance(memory, Memory):
            _require_choice("memory", memory, ["lstm", "gru", None])
        elif memory_size != 64:
            raise SettingError(
                f"memory_size is for lstm and gru; give {type(memory).__name__} its own"
            )
        if not isinstance(value_head, ValueHead | None):
            raise SettingError(f"value_head takes a ValueHead, and was given {value_head!r}")
        self.hidden_sizes = list(hidden_sizes)
        self.activation = activation
        self._critic_layers = None
        if critic_sizes is not None or critic_activation or critic_layer_norm:
            sizes = list(hidden_sizes if critic_sizes is None else critic_sizes)
            self._critic_layers = sizes, critic_activation or activation, critic_layer_norm
        self.initial_log_std = initial_log_std
        self.orthogonal_init = orthogonal_init
        self.normalize_observations = normalize_observations
        self.freeze_normalizer = freeze_normalizer
        self.shared = shared
        self.continuous_head = continuous_head
        self.rescale_actions = rescale_actions
        # Copies of these two are built. As submodules, the originals would be saved and trained.
        vars(self).update(memory=memory, _value_head=value_head)
        self.memory_size = memory_size
        self.sequence_length = sequence_length if memory else 1
        self.encoders = dict(encoders or {})
        self.critic_only = list(critic_only)
        self.action_order = [action_order] if isinstance(action_order, str) else list(action_order)
        self.register_load_state_dict_pre_hook(_keep_stored_value_output)

    def make_body(self, inputs: int) -> nn.Module:
        """The layers from encoded observations ``[N, inputs]`` to features. Override at will."""
        return mlp(inputs, self.hidden_sizes, self.activation)

    def make_critic_body(self, inputs: int) -> nn.Module:
        """The same for the critic. It is ``make_body``, unless settings give it other layers."""
        return mlp(inputs, *self._critic_layers) if self._critic_layers else self.make_body(inputs)

    def make_encoder(self, entry: Entry) -> Encoder:
        """The encoder of an observation entry that ``encoders`` does not name."""
        return default_set_encoder(entry) if isinstance(entry, SetEntry) else default_encoder(entry)

    def make_head(self, entry: Entry) -> Head:
        if isinstance(entry, PickEntry):
            return Pointer(entry)
        if entry.categorical:
            return GroupedCategorical(entry) if needs_groups(entry) else Categorical(entry)
        if self.continuous_head == "beta":
            return Beta(entry)
        if self.continuous_head == "squashed":
            return SquashedGaussian(entry, self.initial_log_std)
        gaussian = ColouredGaussian if self.continuous_head == "coloured" else Gaussian
        return gaussian(entry, self.initial_log_std, self.rescale_actions)

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        entries = spaces.observation
        self.names = [entry.name for entry in entries]
        require_entries("encoders", self.encoders, self.names)
        require_entries("critic_only", self.critic_only, self.names)
        hidden = [*self.critic_only, *spaces.critic_only]
        public = [entry for entry in entries if not entry.within(hidden)]
        private = [entry for entry in entries if entry.within(hidden)]
        if not public:
            raise SettingError(
                f"critic_only={self.critic_only} leaves the actor nothing to observe; "
                "take an entry out of it"
            )
        has_picture = any(e.is_image and min(image_sides(e)) >= SMALLEST_PICTURE for e in public)
        self.shares_features = has_picture if self.shared is None else self.shared

        self.masked = spaces.mask_source is not None
        wanted = self.normalize_observations
        self.normalizers: Any = nn.ModuleList(
            SetNormalizer(e, wanted) if isinstance(e, SetEntry) else Normalizer(e, wanted)
            for e in entries
        )
        require_memory(
            16 * spaces.mask_size * [1, *self.hidden_sizes][-1],
            f"an output for each of {spaces.mask_size:,} choices",
            "split the action into several smaller ones",
        )
        self.heads = self._heads(spaces, [entry.name for entry in private])
        self.actor_tower = self._tower(public, self.make_body, self.memory)
        self.heads.build_for(self.actor_tower.size, self.actor_tower.item_features)
        self.actor_output = nn.Linear(self.actor_tower.size, sum(self.heads.input_sizes))
        self.critic_tower: Tower | None = None
        self.critic_output: nn.Linear | ValueHead | None = None
        self.critic_feature_count = None
        if critic:
            if not self.shares_features:
                self.critic_tower = self._tower(entries, self.make_critic_body, self.memory)
            elif private:
                self.critic_tower = self._tower(private, self.make_critic_body, None)
            elif self._critic_layers:
                raise SettingError(
                    "the critic reads the actor's features, so critic_sizes, critic_activation "
                    "and critic_layer_norm have no layers to shape; set shared=false"
                )
            own = self.critic_tower.size if self.critic_tower else 0
            self.critic_feature_count = own + (self.actor_tower.size if self.shares_features else 0)
            self.critic_output = self._value_output(self.critic_feature_count)
        self._lay_out_pictures()
        if self.orthogonal_init:
            self._initialize()
        self._note_built(spaces, critic)

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        for module in (self.critic_tower, self.critic_output):
            if module is not None:
                yield from module.parameters()

    def policy_inputs(self, spaces: Spaces) -> list[str]:
        return self.actor_tower.names

    def mask_axes(self) -> dict[str, list[str]]:
        if not isinstance(self.heads, DependentHeads):
            return {}
        names, axes = self.heads.names, self.heads.mask_axes
        return {names[at]: [names[each] for each in axes[at]] for at in self.heads.order}

    def gains_from_compiling(self) -> bool:
        """With items, the time goes on arithmetic, and compiling would add padding to it."""
        has_sets = self.built_for is not None and self.built_for[0].sets
        return not has_sets and super().gains_from_compiling()

    def reset_exploration(self) -> None:
        gaussians = [head for head in self.heads.heads if isinstance(head, Gaussian)]
        if not gaussians:
            super().reset_exploration()
        for head in gaussians:
            head.reset_deviation()

    def _live_arguments(self) -> dict[str, object]:
        head, tower = getattr(self, "critic_output", None), getattr(self, "actor_tower", None)
        live: dict[str, object] = {
            "value_head": head if isinstance(head, ValueHead) else self._value_head
        }
        if tower is not None and isinstance(self.memory, Memory):
            live["memory"] = tower.memory
        return live

    def _heads(self, spaces: Spaces, hidden: Sequence[str]) -> ActionHeads:
        for entry in spaces.action:
            if isinstance(entry, PickEntry) and entry.of in hidden:
                raise SettingError(
                    f"the action '{entry.name}' picks from '{entry.of}', which the actor has to "
                    "see; take it out of critic_only"
                )
        heads = [self.make_head(entry) for entry in spaces.action]
        reads_context = any(type(head).conditional is not Head.conditional for head in heads)
        if self.action_order or spaces.ragged_masks or reads_context:
            return DependentHeads(heads, self.action_order)
        return ActionHeads(heads)

    def _value_output(self, features: int) -> nn.Linear | ValueHead:
        if self._value_head is None:
            return nn.Linear(features, 1)
        head = copy.deepcopy(self._value_head)
        head.build(features)
        return head

    def _tower(
        self, entries: Sequence[Entry], make_body: Callable[[int], nn.Module], memory: MemoryChoice
    ) -> Tower:
        encoders = []
        for entry in entries:
            chosen = [name for name in self.encoders if entry.within([name])]
            encoder = self.encoders[max(chosen, key=len)] if chosen else self.make_encoder(entry)
            encoders.append((entry, copy.deepcopy(encoder)))
        return Tower(encoders, make_body, memory, self.memory_size)

    def _lay_out_pictures(self) -> None:
        """Only where ``CNN`` alone reads them: other code may take a ``view`` of a picture."""
        towers = [tower for tower in (self.actor_tower, self.critic_tower) if tower is not None]
        for name, normalizer in zip(self.names, self.normalizers, strict=True):
            readers = [t.encoders[t.names.index(name)] for t in towers if name in t.names]
            if readers and all(type(encoder) is CNN for encoder in readers):
                normalizer.memory_order = readers[0].memory_order

    def _initialize(self) -> None:
        gains: dict[Any, float] = {self.actor_output: 0.01, self.critic_output: 1.0}
        gains |= dict.fromkeys(self.heads.last_layers(), 0.01)
        given = [m for m in self.modules() if isinstance(m, Encoder | Memory | ValueHead)]
        # Users' own layers, and frozen ones, may hold pretrained weights.
        kept = {module for each in given if type(each) is not CNN for module in each.modules()}
        for module in self.modules():
            if (
                isinstance(module, nn.Linear | nn.Conv2d)
                and module.weight.requires_grad
                and module not in kept
            ):
                nn.init.orthogonal_(module.weight, gains.get(module, 2**0.5))
                if module.bias is not None:
                    nn.init.zeros_(module.bias)


def _keep_stored_value_output(agent: Any, weights: dict[str, Any], prefix: str, *_: Any) -> None:
    """A critic that was stored with one linear output, as was once the default, stays so."""
    is_default = type(getattr(agent, "critic_output", None)) is NormalizedValue
    if is_default and f"{prefix}critic_output.weight" in weights:
        device, agent._value_head = agent.actor_output.weight.device, None
        agent.critic_output = nn.utils.skip_init(
            nn.Linear, agent.critic_feature_count, 1, device=device
        )


def _require_choice(name: str, value: object, choices: list[Any]) -> None:
    if value not in choices:
        raise SettingError(f"{name}={value!r} is not one of {choices}")
