"""Prompts as tokens, with a choice for those that are too long."""

import sys
from collections.abc import Sequence
from typing import Literal

from ppo_lightning.errors import SettingError, warn
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.text_model import TextModel

LongPrompts = Literal["refuse", "skip", "cut"]


def encode_prompts(
    model: TextModel,
    prompts: Sequence[Prompt],
    room: int,
    long_prompts: LongPrompts = "refuse",
    max_tokens: int | None = None,
) -> list[tuple[Prompt, list[int]]]:
    """Each prompt that is kept, with tokens that leave ``room`` for a response."""
    context = model.context or sys.maxsize
    limit = min(context - room, max_tokens or sys.maxsize)
    kept, too_long = [], []
    for prompt in prompts:
        tokens = model.encode(prompt, room) if long_prompts == "refuse" else model.tokenize(prompt)
        if len(tokens) <= limit:
            kept.append((prompt, tokens))
            continue
        too_long.append(prompt.place)
        if long_prompts == "refuse":
            raise SettingError(
                f"{prompt.place}: {len(tokens):,} tokens are more than max_prompt_tokens={limit}; "
                "shorten it, or set long_prompts to skip or cut"
            )
        if long_prompts == "cut":
            kept.append((prompt, _cut(model, prompt, tokens, limit)))
    if not kept:
        raise SettingError(
            f"every prompt is longer than the {max(limit, 0):,} tokens that fit; lower "
            "rollout_steps, raise max_prompt_tokens, or use long_prompts=cut"
        )
    require_known_tokens(model, kept)
    if too_long:
        warn(
            f"{'Cut' if long_prompts == 'cut' else 'Skipped'} {len(too_long):,} of "
            f"{len(prompts):,} prompts that are longer than {limit:,} tokens; the first is "
            f"{too_long[0]}."
        )
    return kept


def require_known_tokens(model: TextModel, kept: list[tuple[Prompt, list[int]]]) -> None:
    known = len(model.network.get_input_embeddings().weight)
    for prompt, tokens in kept:
        if max(tokens) >= known:
            raise SettingError(
                f"{prompt.place}: the token {model.tokenizer.decode([max(tokens)])!r} has no "
                f"embedding in '{model.name}'; remove it, or save the model with resized embeddings"
            )


def _cut(model: TextModel, prompt: Prompt, tokens: list[int], limit: int) -> list[int]:
    """The start of its text goes. The chat template and any earlier messages stay."""
    before, after = model.frame(prompt)
    if before + after >= limit:
        raise SettingError(
            f"{prompt.place} cannot be cut to {max(limit, 0):,} tokens, since its template and "
            f"earlier messages take {before + after:,}; use long_prompts=skip"
        )
    return tokens[:before] + tokens[before - limit :]
