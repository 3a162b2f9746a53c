"""Training an actor and a critic that were written for TorchRL."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, kl_divergence
from torch.overrides import TorchFunctionMode
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.modules.distributions.utils import sample_and_log_prob

from ppo_lightning.acting import Decision
from ppo_lightning.agents import Agent
from ppo_lightning.agents.continuous_heads import INSIDE, WIDEST
from ppo_lightning.batch import unpack
from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.runtime import randomness
from ppo_lightning.spaces import MASK, Entry, Spaces

Given: TypeAlias = type[TensorDictModuleBase] | TensorDictModuleBase
PROBE_ROWS = 2


class TorchRLAgent(Agent):
    """Trains TorchRL's modules in place, with their own distribution.

    They read ``observation``, or a ``Dict`` space's entries under their keys, and ``action_mask``
    where the environment has one. Nothing is normalised, and a ``Box`` action is only clipped.

    Args:
        actor: A ``ProbabilisticActor``. A subclass that takes no arguments may be given as the
            class; a config can then name it, and a checkpoint can rebuild it.
        critic: A ``ValueOperator``, or such a class. It may share layers with the actor.
    """

    def __init__(self, actor: Given, critic: Given | None = None) -> None:
        super().__init__()
        self.policy = _made("actor", actor)
        self.critic = None if critic is None else _made("critic", critic)
        if not hasattr(self.policy, "build_dist_from_params"):
            raise SettingError(
                f"the actor, a {type(self.policy).__name__}, has no distribution; PPO needs a "
                "ProbabilisticActor"
            )

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        spaces.require_fixed_sizes("TorchRLAgent", "use ActorCritic, with an Encoder of your own")
        if critic and self.critic is None:
            raise SettingError("value_loss needs a critic; give TorchRLAgent a ValueOperator")
        if len(spaces.action) > 1 or len(self.policy.dist_sample_keys) > 1:
            raise SettingError("TorchRLAgent takes one action entry; use ActorCritic for several")
        if spaces.mask_source and MASK not in self.policy.in_keys:
            raise SettingError(
                f"the environment has action masks, and the actor does not read '{MASK}'; use "
                "MaskedCategorical, or set use_masks=False"
            )
        self.keys = {entry.name: torchrl_key(entry) for entry in spaces.observation}
        (self.entry,) = spaces.action
        self.uses_critic = critic
        training = self.training
        self.eval()._probe(spaces)
        self.train(training)
        self._note_built(spaces, critic)

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        inputs = self._inputs(observation, mask, state.shape[:1])
        parameters = self._parameters_of(inputs)
        if generator is None:
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                action = self.policy(inputs)[self.policy.dist_sample_keys[0]]
        else:
            with randomness.drawing_from(generator):
                action = self.policy.build_dist_from_params(parameters).sample()
        record = {"action": action, "old_distribution": parameters}
        return Decision({self.entry.name: self._for_environment(action)}, record, state)

    def annotate(self, batch: TensorDict) -> TensorDict:
        old = self.policy.build_dist_from_params(batch["old_distribution"])
        batch["old_log_prob"] = _per_step(old.log_prob(batch["action"]), batch)
        if self.uses_critic:
            batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        return self._now_and_next(lambda inputs: self._criticize(inputs)[0], batch)

    def features_for_values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        return self._now_and_next(lambda inputs: self._criticize(inputs)[1], batch)

    def _now_and_next(self, read: Callable[..., Any], batch: TensorDict) -> tuple[Tensor, Tensor]:
        now = read(self._read(batch.reshape(-1), "observation")).unflatten(0, batch.batch_size)
        # Elsewhere the next observation is the next step's, and a next image is not even kept.
        cut = batch["done"].clone()
        cut[:, -1] = True
        following = now.roll(-1, 1)
        following[cut] = read(self._read(batch[cut], "next_observation"))
        return now, following

    def score(self, batch: TensorDict) -> TensorDict:
        inputs = self._read(batch, "observation")
        old = self.policy.build_dist_from_params(batch["old_distribution"])
        batch["distribution"] = self._parameters_of(inputs)
        new = self.policy.build_dist_from_params(batch["distribution"])
        batch["log_prob"] = _per_step(new.log_prob(batch["action"]), batch)
        entropy = new.entropy() if self.has_entropy else _sampled_entropy(new)
        batch["entropy"] = _per_step(entropy, batch)
        if self.has_kl:
            batch["kl"] = _per_step(kl_divergence(old, new), batch)
        else:  # Schulman's estimate, from the action that was taken
            log_ratio = batch["log_prob"] - batch["old_log_prob"]
            batch["kl"] = log_ratio.expm1() - log_ratio
        if "old_value" in batch.keys():
            batch["value"], features = self._criticize(inputs)
            if self.critic_feature_count is not None:
                batch["critic_features"] = features
        return batch

    def as_sample(self, action: dict[str, Tensor]) -> dict[str, Tensor]:
        sent = action[self.entry.name]
        low, high = (
            torch.tensor(each).to(sent.device) for each in (self.entry.low, self.entry.high)
        )
        if self.one_hot:
            sent = nn.functional.one_hot((sent - low).long(), self.entry.choices[0])
        elif self.entry.categorical:
            sent = sent - low
        else:  # a squashed distribution has no density on its bounds
            is_bounded = (low > -WIDEST) & (high < WIDEST)
            margin = torch.where(is_bounded, (high - low) * (1 - INSIDE) / 2, 0)
            sent = sent.clamp(low + margin, high - margin)
        shape, dtype = self.sample_form
        return {self.entry.name: sent.reshape(-1, *shape).to(dtype)}

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        shared = set(self.policy.parameters())
        return (parameter for parameter in self.parameters() if parameter not in shared)

    def policy_inputs(self, spaces: Spaces) -> list[str]:
        return [name for name, key in self.keys.items() if _is_read(key, self.policy)]

    def gains_from_compiling(self) -> bool:
        """Some distributions do not trace, so it is compiled only on request."""
        return False

    def _inputs(self, observation: dict[str, Tensor], mask: Tensor | None, rows: Any) -> TensorDict:
        inputs = TensorDict({self.keys[name]: value for name, value in observation.items()}, rows)
        return inputs if mask is None else inputs.set(MASK, mask)

    def _read(self, steps: TensorDict, key: str) -> TensorDict:
        observation = unpack(steps[key], "observation")
        return self._inputs(observation, steps.get(MASK, None), steps.batch_size)

    def _parameters_of(self, inputs: TensorDict) -> TensorDict:
        """In fp32 under any precision: bf16 would round log-probabilities to two digits."""
        outputs = self.policy.get_dist_params(inputs.copy()).select(*self.policy.dist_params_keys)
        return outputs.apply(lambda value: value.float() if value.is_floating_point() else value)

    def _criticize(self, inputs: TensorDict) -> tuple[Tensor, Tensor | None]:
        """The value, and what the critic's last linear layer read, which streams read too."""
        assert self.critic is not None
        read: list[Tensor] = []
        with _LinearInputs(read):
            outputs = self.critic(inputs.copy())
        key = "state_value" if "state_value" in outputs.keys() else self.critic.out_keys[-1]
        is_flat = bool(read) and read[-1].shape[:-1] == inputs.batch_size
        return outputs[key].reshape(inputs.batch_size).float(), read[-1] if is_flat else None

    def _for_environment(self, action: Tensor) -> Tensor:
        low, high = (torch.tensor(self.entry.low), torch.tensor(self.entry.high))
        if self.one_hot:
            action = action.long().argmax(-1)
        action = action.reshape(-1, *self.entry.shape)
        if self.entry.categorical:
            return action.long() + low.to(action.device)
        return action.clamp(low.to(action), high.to(action))

    @torch.no_grad()
    def _probe(self, spaces: Spaces) -> None:
        """Run both once, which also makes the weights of lazy layers."""
        device = next(self.parameters()).device
        observation = {}
        for entry in spaces.observation:
            rows = np.zeros((PROBE_ROWS, *entry.shape)).clip(entry.low, entry.high)
            observation[entry.name] = torch.tensor(rows.astype(entry.stored_dtype), device=device)
        mask = None
        if spaces.mask_source:
            mask = torch.ones(PROBE_ROWS, spaces.mask_size, dtype=torch.bool, device=device)
        inputs = self._inputs(observation, mask, [PROBE_ROWS])
        _require_inputs("actor", self.policy, inputs)
        if self.uses_critic:
            _require_inputs("critic", self.critic, inputs)
        try:
            distribution = self.policy.build_dist_from_params(self._parameters_of(inputs))
            features = self._criticize(inputs)[1] if self.uses_critic else None
        except Exception as error:
            cause = first_line(error.__cause__ or error)
            raise SettingError(
                f"TorchRLAgent's modules fail where it {spaces}: {cause}; "
                "check their in_keys and sizes"
            ) from error
        self.critic_feature_count = None if features is None else features.shape[-1]
        with randomness.drawing_from(torch.Generator(device)):
            sample = distribution.sample()[0]
        self.one_hot = _is_one_hot(distribution, sample, self.entry)
        self.sample_form = sample.shape, sample.dtype
        self.has_entropy = _has_formula(distribution.entropy)
        self.has_kl = _has_formula(kl_divergence, distribution, distribution)


class _LinearInputs(TorchFunctionMode):
    """Notes what each linear layer reads. Unlike a hook, it can be added in compiled code."""

    def __init__(self, read: list[Tensor]) -> None:
        super().__init__()
        self.read = read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            self.read.append(args[0])
        return func(*args, **(kwargs or {}))


def torchrl_key(entry: Entry) -> tuple[str, ...]:
    """Where TorchRL's environments keep an entry."""
    return tuple(map(str, entry.path)) or (entry.name,)


def _made(role: str, given: Any) -> Any:
    if isinstance(given, type) and issubclass(given, TensorDictModuleBase):
        return given()
    if not isinstance(given, TensorDictModuleBase):
        raise SettingError(
            f"the {role} is a {type(given).__name__}; TorchRLAgent takes a ProbabilisticActor "
            "and a ValueOperator"
        )
    return given


def _is_read(key: tuple[str, ...], module: TensorDictModuleBase) -> bool:
    paths = [(name,) if isinstance(name, str) else name for name in module.in_keys]
    return any(key[: len(path)] == path for path in paths)


def _require_inputs(role: str, module: TensorDictModuleBase, inputs: TensorDict) -> None:
    if missing := [key for key in module.in_keys if key not in inputs.keys(include_nested=True)]:
        remedy = "for memory, use ActorCritic" if "is_init" in missing else "change its in_keys"
        held = list(inputs.keys(include_nested=True, leaves_only=True))
        raise SettingError(f"the {role} reads {missing}, and a step holds {held}; {remedy}")


def _is_one_hot(distribution: Distribution, sample: Tensor, entry: Entry) -> bool:
    """How the actor writes its action. One that the space could not take is refused."""
    one_hot = entry.categorical and entry.size == 1 and list(sample.shape) == entry.choices
    fits = one_hot or sample.numel() == entry.size
    if entry.categorical:
        fits &= bool((sample == sample.long()).all())
        if isinstance(distribution, Categorical):
            fits &= set(entry.choices) == {distribution.logits.shape[-1]}
    else:
        fits &= sample.is_floating_point()
    if not fits:
        raise SettingError(
            f"the actor's {type(distribution).__name__} does not fit ({entry}); it gives actions "
            f"of shape {list(sample.shape)}, from parameters for another kind or size of space"
        )
    return one_hot


def _has_formula(formula: Callable[..., Tensor], *distributions: Distribution) -> bool:
    """Asked once, since compiled code can neither catch this nor look up a KL that is new."""
    try:
        formula(*distributions)
    except NotImplementedError:
        return False
    return True


def _sampled_entropy(distribution: Distribution) -> Tensor:
    """Such as TanhNormal's, which TorchRL also estimates from a draw."""
    return -sample_and_log_prob(distribution, reparameterize=distribution.has_rsample)[1]


def _per_step(values: Tensor, batch: TensorDict) -> Tensor:
    """An action's elements are independent, so their terms add."""
    return values.reshape(*batch.batch_size, -1).sum(-1)
