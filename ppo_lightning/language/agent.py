"""A language model as the actor, another as the critic, and a frozen one as the reference."""

from collections.abc import Iterator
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
from ppo_lightning.language import pretrained
from ppo_lightning.language.frozen import leave_frozen_weights_out
from ppo_lightning.language.text_model import TextModel, run
from ppo_lightning.language.tokens import TOKEN_SPACES, contexts, per_step
from ppo_lightning.spaces import Spaces


class LanguageAgent(Agent):
    """Any Hugging Face causal model, for ``TokenRollouts``.

    Args:
        model: Its name on the Hugging Face Hub, or a folder.
        critic_model: The critic's own model, with the same vocabulary. By default, ``model``.
        shared: Put the value head on the actor's trunk, in place of a second model.
        reference: Keep the untrained model, for ``ReferenceKL``. With LoRA it costs no memory.
        lora_rank: Train LoRA adapters of this rank, and freeze the rest. None trains everything.
        lora_alpha: Adapters are scaled by ``lora_alpha / lora_rank``. By default, by 1.
        lora_targets: The layers that get adapters. By default, every linear one but the output.
        frozen_dtype: How frozen weights are held. ``bfloat16`` halves their memory.
        temperature: Divides the logits, in sampling and scoring alike.
        chat_template: Apply the model's chat template to prompts, if it has one.
        responses_per_pass: Responses that go through a network at once outside the update.
    """

    sequence_length = None

    def annotate(self, batch: TensorDict) -> TensorDict:
        """``old_log_prob`` is there already: the collector kept it as each token was drawn."""
        if self.keeps_reference:
            batch["reference_log_prob"] = self._in_passes(self._reference_log_prob, batch)
        if self.value_head is not None:
            batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        value = self._in_passes(self._value, batch)
        return value, pad(value[:, 1:], (0, 1))  # every response ends its episode

    def score(self, batch: TensorDict) -> TensorDict:
        valued = self.value_head is not None and "old_value" in batch.keys()
        log_probs, features = self.policy(*contexts(batch), hidden=valued and self.shared)
        batch["log_prob"] = _chosen(log_probs, batch)
        # The clamp keeps a token of probability 0 from giving NaN.
        entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)
        batch["entropy"] = per_step(entropy, batch)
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
        self.model_name = str(model)
        self.critic_name = str(critic_model or model)
        self.shared = shared
        self.keeps_reference = reference
        self.lora = lora_rank and (lora_rank, lora_alpha or lora_rank, lora_targets)
        self.frozen_dtype = frozen_dtype
        self.temperature = temperature
        self.chat_template = chat_template
        self.responses_per_pass = responses_per_pass

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        if str(spaces) != str(TOKEN_SPACES):
            raise SettingError("LanguageAgent needs prompts; add --data=TokenRollouts")
        dtype = self.frozen_dtype if self.lora else "float32"
        self.policy = self._text_model(dtype)
        # In a list, or peft's wrapper would register every weight a second time.
        self._adapters = (
            [pretrained.with_lora(self.policy.network, *self.lora)] if self.lora else []
        )
        self.reference = None
        if self.keeps_reference and not self.lora:
            self.reference = self._text_model(self.frozen_dtype).requires_grad_(False)
        self.critic, width = None, self.policy.width
        if critic and not self.shared:
            self.critic, width = self._critic_trunk(dtype)
        self.value_head = pretrained.FullPrecisionLinear(width, 1) if critic else None
        if self.value_head is not None:
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        leave_frozen_weights_out(self, ("policy.", "reference.", "critic."), self.model_name)

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        for part in (self.critic, self.value_head):
            yield from () if part is None else part.parameters()

    def gains_from_compiling(self) -> bool:
        return False

    def export(self, folder: Path) -> None:
        """Write the actor for ``from_pretrained``. Adapters are merged, and so train no more."""
        while self._adapters:
            self.policy.float()  # in bf16, a small change to a weight would be rounded away
            self._adapters.pop().merge_and_unload()
        self.policy.save(folder)

    def _text_model(self, dtype: str) -> TextModel:
        return TextModel(self.model_name, dtype, self.temperature, self.chat_template)

    def _critic_trunk(self, dtype: str) -> tuple[Any, int]:
        name = self.critic_name
        if name != self.model_name and (
            pretrained.load_tokenizer(name).get_vocab() != self.policy.tokenizer.get_vocab()
        ):
            raise SettingError(f"critic_model '{name}' has another vocabulary than the actor")
        model = pretrained.load_model("AutoModelForCausalLM", name, dtype, head=False)
        if self.lora:
            pretrained.with_lora(model, *self.lora)
        return model.base_model, model.get_output_embeddings().in_features

    def _value(self, batch: TensorDict, features: Tensor | None = None) -> Tensor:
        assert self.value_head is not None
        if features is None:
            tokens, last = contexts(batch)
            trunk = self.policy.network.base_model if self.critic is None else self.critic
            features = run(trunk, tokens).last_hidden_state[:, -last:]
        return per_step(self.value_head(features).squeeze(-1), batch)

    def _reference_log_prob(self, batch: TensorDict) -> Tensor:
        with self._adapters[0].disable_adapter() if self._adapters else nullcontext():
            log_probs, _ = (self.reference or self.policy)(*contexts(batch))
        return _chosen(log_probs, batch)

    def _in_passes(self, function: Any, batch: TensorDict) -> Tensor:
        """So that logits over the vocabulary never exist for the whole rollout."""
        return in_pieces(function, batch, self.responses_per_pass * batch.shape[1])


def _chosen(log_probs: Tensor, batch: TensorDict) -> Tensor:
    action = batch["action"][:, : log_probs.shape[1], None].clamp(min=0)
    return per_step(log_probs.gather(-1, action).squeeze(-1), batch)
