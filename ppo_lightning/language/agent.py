"""A language model as the actor, another as the critic, and a frozen one as the reference."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import pad

from ppo_lightning.acting import Decision
from ppo_lightning.agents.base import Agent, in_pieces
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.language import pretrained, trunk
from ppo_lightning.language.adapters import Adapters, Lora, base_of
from ppo_lightning.language.frozen import leave_frozen_weights_out
from ppo_lightning.language.text_model import TextModel
from ppo_lightning.language.tokens import TOKEN_SPACES, per_step, prompts_and_responses
from ppo_lightning.spaces import Spaces


class LanguageAgent(Agent):
    """Any Hugging Face causal model, for ``TokenRollouts``.

    Args:
        model: Its name on the Hugging Face Hub, or a folder. A LoRA adapter is trained further.
        critic_model: The critic's own model, with the same vocabulary. By default, ``model``.
        shared: Put the value head on the actor's trunk, in place of a second model.
        reference: Offer the untrained model to parts that read it, as ``ReferenceKL`` does. With
            LoRA it costs no memory.
        lora_rank: Train LoRA adapters of this rank, and freeze the rest. None trains everything.
        lora_alpha: Adapters are scaled by ``lora_alpha / lora_rank``. By default, by 1.
        lora_targets: The layers that get adapters. By default, every linear one but the output.
        frozen_dtype: How frozen weights are held. ``bfloat16`` halves their memory.
        temperature: Divides the logits, in sampling and scoring alike.
        chat_template: Apply the model's chat template to prompts, if it has one.
        responses_per_pass: Responses that go through a network at once outside the update.
        stop: A response also ends with the token that completes one of these strings.
        gradient_checkpointing: Work out each layer again in the backward pass, to save memory.
    """

    sequence_length = None

    def annotate(self, batch: TensorDict) -> TensorDict:
        """``old_log_prob`` is there already: the collector kept it as each token was drawn."""
        if self.keeps_reference and self._reference_is_read:
            batch["reference_log_prob"] = self._in_passes(self._reference_log_prob, batch)
        if self.value_head is not None:
            batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        value = self._in_passes(self._value, batch)
        return value, pad(value[:, 1:], (0, 1))  # every response ends its episode

    def score(self, batch: TensorDict) -> TensorDict:
        valued = self.value_head is not None and "old_value" in batch.keys()
        log_prob, entropy, features = self.policy.score(*prompts_and_responses(batch))
        batch["log_prob"], batch["entropy"] = per_step(log_prob, batch), per_step(entropy, batch)
        log_ratio = torch.where(batch["valid"], batch["log_prob"] - batch["old_log_prob"], 0)
        batch["kl"] = log_ratio.expm1() - log_ratio
        if valued:
            batch["value"] = self._value(batch, features)
        return batch

    def score_policy(self, batch: TensorDict) -> TensorDict:
        def score(piece: TensorDict) -> Tensor:
            scored = self.score(piece.exclude("old_value"))
            return torch.stack([scored["kl"], scored["entropy"]], -1)

        batch["kl"], batch["entropy"] = self._in_passes(score, batch).unbind(-1)
        return batch

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        """The next token after ``[B, P]`` tokens. Rollouts call ``generate`` once instead."""
        token, log_prob = self.policy.generate(observation["observation"], 1, generator)
        record = {"action": token[:, 0], "old_log_prob": log_prob[:, 0]}
        return Decision({"action": token[:, 0]}, dict(record), state)

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        critic_model: str | None = None,
        shared: bool = False,
        reference: bool = True,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        frozen_dtype: Literal["float32", "bfloat16"] = "float32",
        temperature: float = 1.0,
        chat_template: bool = True,
        responses_per_pass: int = 16,
        stop: list[str] | None = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        require_positive("temperature", temperature)
        require_range("responses_per_pass", responses_per_pass, 1)
        for name, value in (("lora_rank", lora_rank), ("lora_alpha", lora_alpha)):
            if value is not None:
                require_positive(name, value)
        if lora_rank is None and (lora_alpha or lora_targets):
            raise SettingError("lora_alpha and lora_targets need lora_rank")
        if shared and critic_model:
            raise SettingError("shared=true has no second model; leave out critic_model")
        self.stop = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in self.stop):
            raise SettingError(f"stop={stop!r} must be a list of strings, none of them empty")
        self.model_name = str(model)
        self.critic_name = str(critic_model or model)
        self.shared = shared
        self.keeps_reference = reference
        self.lora = Lora(lora_rank, lora_alpha, lora_targets) if lora_rank else None
        self.frozen_dtype = frozen_dtype
        self.temperature = temperature
        self.chat_template = chat_template
        self.responses_per_pass = responses_per_pass
        self.gradient_checkpointing = gradient_checkpointing
        self._reference_is_read = True

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        if str(spaces) != str(TOKEN_SPACES):
            raise SettingError("LanguageAgent needs prompts; add --data=TokenRollouts")
        base, dtype = self._source(self.model_name)
        self.policy = self._text_model(base, dtype)
        self._adapters = self._make_trainable(self.policy.network, self.model_name, base)
        self._references: list[TextModel] = []  # in a list, so that it is no part of the state
        self.critic, width = None, self.policy.width
        if critic and not self.shared:
            self.critic, width = self._critic_trunk()
        self.value_head = pretrained.FullPrecisionLinear(width, 1) if critic else None
        if self.value_head is not None:
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        leave_frozen_weights_out(self, ("policy.", "critic."), self.model_name)

    def serve(self, readers: Sequence[object]) -> None:
        self._reference_is_read = any(map(_may_read_reference, readers))

    @property
    def reference(self) -> TextModel | None:
        """The untrained model, loaded when first asked for. With adapters, the actor stands in."""
        if not self.keeps_reference or self._adapters:
            return None
        if not self._references:
            with torch.random.fork_rng(devices=[]):  # so that when it is loaded changes nothing
                loaded = self._text_model(self.model_name, self.frozen_dtype)
            self._references.append(loaded.requires_grad_(False))
        return self._references[0].to(self.policy.network.device)

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        for part in (self.critic, self.value_head):
            yield from () if part is None else part.parameters()

    def gains_from_compiling(self) -> bool:
        return False

    def export(self, folder: Path) -> None:
        """Write the actor for ``from_pretrained``. Adapters are merged, and so train no more."""
        if self._adapters:
            self.policy.float()  # in bf16, a small change to a weight would be rounded away
            self._adapters.merge()
            self._adapters = None
        self.policy.save(folder)

    def export_adapter(self, folder: Path) -> None:
        """Write the actor's adapters alone, for ``PeftModel.from_pretrained``."""
        if not self._adapters:
            raise SettingError("this run trained the whole model, so it has no adapter to export")
        self._adapters.save(folder)
        self.policy.tokenizer.save_pretrained(folder)

    def _source(self, name: str) -> tuple[str, str]:
        """The model to load for ``name``, which may be an adapter of it, and in which type."""
        base = base_of(name)
        return base or name, self.frozen_dtype if base or self.lora else "float32"

    def _text_model(self, base: str, dtype: str) -> TextModel:
        tokenizer = _tokenizer(self.model_name, base)
        return TextModel(base, dtype, self.temperature, self.chat_template, self.stop, tokenizer)

    def _make_trainable(self, model: Any, name: str, base: str) -> Adapters | None:
        if self.gradient_checkpointing:
            trunk.switch_on_checkpointing(model)
        start = None if name == base else name
        return Adapters(model, start, self.lora) if start or self.lora else None

    def _critic_trunk(self) -> tuple[Any, int]:
        name = self.critic_name
        base, dtype = self._source(name)
        if name != self.model_name and (
            _tokenizer(name, base).get_vocab() != self.policy.tokenizer.get_vocab()
        ):
            raise SettingError(f"critic_model '{name}' has another vocabulary than the actor")
        model = pretrained.load_model("AutoModelForCausalLM", base, dtype, head=False)
        width = model.get_output_embeddings().in_features
        self._critic_shares_prompts = trunk.can_share_prompts(model.base_model)
        self._make_trainable(model, name, base)
        return model.base_model, width

    def _value(self, batch: TensorDict, features: Tensor | None = None) -> Tensor:
        assert self.value_head is not None
        if self.critic is not None:
            texts = prompts_and_responses(batch)
            features = trunk.features(self.critic, *texts, self._critic_shares_prompts)
        elif features is None:
            features = self.policy.features(*prompts_and_responses(batch))
        return per_step(self.value_head(features).squeeze(-1), batch)

    def _reference_log_prob(self, batch: TensorDict) -> Tensor:
        with self._adapters.as_at_first() if self._adapters else nullcontext():
            log_prob, _, _ = (self.reference or self.policy).score(*prompts_and_responses(batch))
        return per_step(log_prob, batch)

    def _in_passes(self, function: Any, batch: TensorDict) -> Tensor:
        """So that activations never exist for the whole rollout."""
        return in_pieces(function, batch, self.responses_per_pass * batch.shape[1])


def _may_read_reference(part: object) -> bool:
    """The library's parts say if they do. A user's may, unless it has ``needs_reference=False``."""
    is_users = not type(part).__module__.startswith("ppo_lightning.")
    return getattr(part, "needs_reference", is_users)


def _tokenizer(name: str, base: str) -> Any:
    """An adapter is often saved without one."""
    try:
        return pretrained.load_tokenizer(name)
    except SettingError:
        if name == base:
            raise
    try:
        return pretrained.load_tokenizer(base)
    except SettingError as error:
        raise SettingError(f"'{name}' is an adapter of '{base}': {error}") from error
