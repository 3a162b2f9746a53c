"""A causal model with its tokenizer: text in, tokens and their probabilities out."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ppo_lightning.errors import DivergedError, SettingError, first_line
from ppo_lightning.language import pretrained
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.tokens import PADDING, model_inputs


class TextModel(nn.Module):
    """Samples from, and scores with, the same distribution: ``softmax(logits / temperature)``."""

    def __init__(self, name: str, dtype: str, temperature: float, chat_template: bool) -> None:
        super().__init__()
        self.name = name
        self.temperature = temperature
        self.tokenizer = pretrained.load_tokenizer(name)
        self.network = pretrained.load_model("AutoModelForCausalLM", name, dtype)
        self.chat = chat_template and self.tokenizer.chat_template is not None
        head = self.network.get_output_embeddings()
        self.width: int = head.in_features
        self.network.set_output_embeddings(pretrained.FullPrecisionLinear.sharing(head))
        # Saved settings such as top_k or a repetition penalty would change what is sampled.
        self.saved_settings = self.network.generation_config
        self.network.generation_config = type(self.saved_settings)()
        ends = self.saved_settings.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        #: The tokens that end a response.
        self.ends: list[int] = sorted(set(ends) - {None})

    def encode(self, prompt: Prompt, room: int) -> list[int]:
        """The prompt's tokens, which must leave ``room`` for a response."""
        if not self.chat and not isinstance(prompt.content, str):
            raise SettingError(
                f"{prompt.place}: a conversation needs a chat template, and none is in use for "
                f"'{self.name}'"
            )
        try:
            text = prompt.content
            if self.chat:
                text = self.tokenizer.apply_chat_template(
                    prompt.messages, tokenize=False, add_generation_prompt=True
                )
            tokens: list[int] = self.tokenizer.encode(
                text, add_special_tokens=not self.chat, verbose=False
            )
        except Exception as error:  # a template raises whatever its author chose
            raise SettingError(f"{prompt.place}: cannot tokenize: {first_line(error)}") from error
        if not tokens:
            raise SettingError(f"{prompt.place}: the prompt has no token")
        limit = pretrained.context_length(self.network)
        if limit and len(tokens) + room > limit:
            raise SettingError(
                f"{prompt.place}: {len(tokens):,} tokens of prompt and {room:,} of response do not "
                f"fit the {limit:,} that '{self.name}' can read; shorten it, or lower rollout_steps"
            )
        return tokens

    def decode(self, prompt: Sequence[int], response: Sequence[int]) -> str:
        """Decoded after its prompt, because some tokenizers drop a leading space."""
        said = [token for token in response if token != PADDING and token not in self.ends]
        before, whole, alone = (
            self.tokenizer.decode(tokens, skip_special_tokens=True)
            for tokens in (prompt, [*prompt, *said], said)
        )
        return str(whole.removeprefix(before) if whole.startswith(before) else alone)

    @torch.no_grad()
    def generate(
        self, prompts: Tensor, steps: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """``[B, steps]`` tokens, with ``PADDING`` after an end, and their log-probabilities.

        With no generator, the likeliest token is taken each time.
        """
        drawn: list[Tensor] = []

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            # transformers keeps the cache; the draw is made here, from the run's own generator.
            log_probs = (logits.float() / self.temperature).log_softmax(-1)
            if log_probs.isnan().any():
                raise DivergedError("the model's logits became NaN; try a lower learning rate")
            if generator is None:
                token = log_probs.argmax(-1, keepdim=True)
            else:
                token = _sample(log_probs, generator)
            drawn.append(log_probs.gather(-1, token))
            return torch.zeros_like(logits).scatter_(-1, token, 1)

        inputs = model_inputs(prompts)
        tokens = self.network.generate(
            inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            logits_processor=pretrained.library("transformers").LogitsProcessorList([choose]),
            max_new_tokens=steps,
            do_sample=False,
            use_cache=True,
            eos_token_id=self.ends or None,
            pad_token_id=self.ends[0] if self.ends else 0,
        )[:, prompts.shape[1] :]
        is_end = self.is_end(tokens)
        after_end = is_end.cumsum(1) > is_end.long()
        log_prob, rest = torch.cat(drawn, 1)[:, : tokens.shape[1]], (0, steps - tokens.shape[1])
        return (
            pad(tokens.masked_fill(after_end, PADDING), rest, value=PADDING),
            pad(log_prob.masked_fill(after_end, 0), rest),
        )

    def is_end(self, tokens: Tensor) -> Tensor:
        return torch.isin(tokens, tokens.new_tensor(self.ends))

    def forward(self, tokens: Tensor, last: int, hidden: bool = False) -> tuple[Tensor, Any]:
        """Log-probabilities over the vocabulary at the ``last`` positions; if asked, features."""
        output = run(self.network, tokens, logits_to_keep=last, output_hidden_states=hidden)
        log_probs = (output.logits[:, -last:].float() / self.temperature).log_softmax(-1)
        return log_probs, output.hidden_states[-1][:, -last:] if hidden else None

    def save(self, folder: Path) -> None:
        own, self.network.generation_config = self.network.generation_config, self.saved_settings
        try:
            with pretrained.quietly():
                self.network.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
        finally:
            self.network.generation_config = own


def run(network: Any, tokens: Tensor, **options: Any) -> Any:
    """One pass with no cache. Architectures without positions or a logit shortcut get neither."""
    arguments = model_inputs(tokens) | options
    accepted = inspect.signature(network.forward).parameters
    for name in ("position_ids", "logits_to_keep"):
        if name not in accepted:
            arguments.pop(name, None)
    return network(**arguments, use_cache=False)


def _sample(log_probs: Tensor, generator: torch.Generator) -> Tensor:
    """One uniform number for each row; ``torch.multinomial`` draws one for each token."""
    dtype = torch.float32 if log_probs.device.type == "mps" else torch.float64  # MPS has no float64
    cumulative = log_probs.exp().cumsum(-1, dtype=dtype)
    uniform = torch.rand(
        len(log_probs), 1, generator=generator, dtype=dtype, device=log_probs.device
    )
    return torch.searchsorted(cumulative, (1 - uniform) * cumulative[:, -1:])
