"""A causal model with its tokenizer: text in, tokens and their probabilities out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.language import generating, logits, pretrained, trunk
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.sharing import distinct, shared_start
from ppo_lightning.language.tokens import PADDING
from ppo_lightning.language.trunk import run


class TextModel(nn.Module):
    """Samples from, and scores with, the same distribution: ``softmax(logits / temperature)``."""

    def __init__(
        self,
        name: str,
        dtype: str,
        temperature: float,
        chat_template: bool,
        stop: Sequence[str] = (),
        tokenizer: Any = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.temperature = temperature
        self.stop = list(stop)
        self.tokenizer = pretrained.load_tokenizer(name) if tokenizer is None else tokenizer
        self.network = pretrained.load_model("AutoModelForCausalLM", name, dtype)
        self.chat = chat_template and self.tokenizer.chat_template is not None
        head = self.network.get_output_embeddings()
        self.width: int = head.in_features
        self.vocabulary: int = head.out_features
        self.network.set_output_embeddings(pretrained.FullPrecisionLinear.sharing(head))
        # Saved settings such as top_k or a repetition penalty would change what is sampled.
        self.saved_settings = self.network.generation_config
        self.network.generation_config = type(self.saved_settings)()
        ends = self.saved_settings.eos_token_id
        ends = [self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        #: The tokens that end a response.
        self.ends: list[int] = sorted(set(ends) - {None})
        self.shares_prompts = trunk.can_share_prompts(self.network.base_model)
        self.scores_in_pieces = logits.follow_from_features(self.network)
        if not self.shares_prompts:
            rank_zero_info(f"'{name}' has a state of its own, so each response reads its prompt.")
        if not self.scores_in_pieces:
            rank_zero_info(f"'{name}' makes logits in a way of its own, so they are held whole.")

    def encode(self, prompt: Prompt, room: int) -> list[int]:
        """The prompt's tokens, which must leave ``room`` for a response."""
        tokens, limit = self.tokenize(prompt), pretrained.context_length(self.network)
        if limit and len(tokens) + room > limit:
            raise SettingError(
                f"{prompt.place}: {len(tokens):,} tokens of prompt and {room:,} of response do not "
                f"fit the {limit:,} that '{self.name}' can read; shorten it, lower rollout_steps, "
                "or set long_prompts to skip or cut"
            )
        return tokens

    def tokenize(self, prompt: Prompt) -> list[int]:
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
        return tokens

    def frame(self, prompt: Prompt) -> tuple[int, int]:
        """How many tokens come before and after the prompt's text, as a chat template's do."""
        own, other = self.tokenize(prompt), self.tokenize(prompt.with_text("?"))
        return shared_start(own, other), shared_start(own[::-1], other[::-1])

    def decode(self, prompt: Sequence[int], response: Sequence[int]) -> str:
        said = [token for token in response if token != PADDING and token not in self.ends]
        return self._text_after(prompt, said, skip_special_tokens=True)

    def _text_after(self, prompt: Sequence[int], said: Sequence[int], **options: bool) -> str:
        """Decoded after its prompt, because some tokenizers drop a leading space."""
        before, whole, alone = (
            self.tokenizer.decode(tokens, **options) for tokens in (prompt, [*prompt, *said], said)
        )
        return str(whole.removeprefix(before) if whole.startswith(before) else alone)

    @torch.no_grad()
    def generate(
        self, prompts: Tensor, steps: int, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """``[B, steps]`` tokens, with ``PADDING`` after an end, and their log-probabilities.

        With no generator, the likeliest token is taken each time.
        """
        drafts = generating.Drafts(prompts, steps, self.temperature, generator, self.has_ended)
        if self.shares_prompts:
            generating.generate_sharing_prompts(self.network, drafts)
        else:
            generating.generate_with_transformers(self.network, drafts)
        return drafts.tokens, drafts.log_probs

    def is_end(self, tokens: Tensor) -> Tensor:
        return torch.isin(tokens, tokens.new_tensor(self.ends))

    def has_ended(self, prompts: Tensor, responses: Tensor) -> Tensor:
        """For each row, whether its last token ends a text or completes a stop string."""
        ended = (self.is_end(responses) | (responses == PADDING)).any(1)
        if not self.stop:
            return ended
        # A token has at least one byte, so a stop string lies within this many.
        longest = min(max(len(stop.encode()) for stop in self.stop), responses.shape[1])
        tails = torch.cat([prompts[:, -1:], responses], 1)[:, -longest - 1 :].clamp(min=0)
        texts = [self._text_after(tail[:1], tail[1:]) for tail in tails.tolist()]
        return ended | ended.new_tensor([any(s in text for s in self.stop) for text in texts])

    def score(self, prompts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each token of the responses: its log-probability, the entropy, and the features."""
        # A model that is sure of its answer gives most of a group the same response.
        texts, rows = distinct(torch.cat([prompts, responses], 1))
        prompts, responses = texts.split([prompts.shape[1], responses.shape[1]], 1)
        if self.scores_in_pieces:
            features = self.features(prompts, responses)
            scores = logits.score_in_pieces(self._log_probs, features, responses, self.vocabulary)
        else:
            log_probs, features = self(texts[:, :-1], responses.shape[1], hidden=True)
            scores = logits.chosen_and_entropy(log_probs, responses)
        log_prob, entropy = scores.index_select(0, rows).unbind(-1)
        return log_prob, entropy, features.index_select(0, rows)

    def features(self, prompts: Tensor, responses: Tensor) -> Tensor:
        return trunk.features(self.network.base_model, prompts, responses, self.shares_prompts)

    def _log_probs(self, features: Tensor) -> Tensor:
        raw = self.network.get_output_embeddings()(features)
        finished = logits.finish(raw, self.network.config.get_text_config())
        return logits.log_probs_of(finished, self.temperature)

    def forward(self, tokens: Tensor, last: int, hidden: bool = False) -> tuple[Tensor, Any]:
        """Log-probabilities over the vocabulary at the ``last`` positions; if asked, features."""
        output = run(self.network, tokens, logits_to_keep=last, output_hidden_states=hidden)
        log_probs = logits.log_probs_of(output.logits[:, -last:], self.temperature)
        return log_probs, output.hidden_states[-1][:, -last:] if hidden else None

    def save(self, folder: Path) -> None:
        own, self.network.generation_config = self.network.generation_config, self.saved_settings
        try:
            with pretrained.quietly():
                self.network.save_pretrained(folder)
                self.tokenizer.save_pretrained(folder)
        finally:
            self.network.generation_config = own
