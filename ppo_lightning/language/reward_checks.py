"""Holding a reward to its contract, and naming the response on which it failed."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppo_lightning.errors import ContractError, PPOError, first_line
from ppo_lightning.language.prompts import Prompt

Scorer = Callable[[Sequence[Prompt], Sequence[str]], Any]
REMEDY = "Correct the reward or the prompt; a reward may give None to decline a response"


def checked_scores(
    name: str, reward: Scorer, prompts: Sequence[Prompt], responses: Sequence[str]
) -> list[float | None]:
    """A finite number for each response, or None where the reward declined it."""
    try:
        given = reward(prompts, responses)
        is_list = getattr(given, "ndim", 1) and hasattr(given, "__iter__")
        scores = list(given) if is_list and not isinstance(given, str | Mapping) else None
    except PPOError:
        raise
    except Exception as error:
        raise _failure_in_batch(name, reward, error, prompts, responses) from error
    if scores is None or len(scores) != len(responses):
        found = f"{given!r:.80}" if scores is None else f"{len(scores)} scores"
        raise ContractError(
            f"the reward {name} gave {found} for {len(responses)} responses; return a list with "
            "one score for each"
        )
    for score, prompt, response in zip(scores, prompts, responses, strict=True):
        if score is not None and not _is_finite(score):
            raise ContractError(
                f"the reward {name} must be a finite number, or None to decline, and was "
                f"{score!r:.80} for {quoted(prompt, response)}"
            )
    return [None if score is None else float(score) for score in scores]


def failure(name: str, error: Exception, prompt: Prompt, response: str) -> ContractError:
    return ContractError(f"{_raised(name, error)} for {quoted(prompt, response)}. {REMEDY}")


def quoted(prompt: Prompt, response: str) -> str:
    return f"the response {response!r:.300} to {prompt.text!r:.300} ({prompt.place})"


def _failure_in_batch(
    name: str, reward: Scorer, error: Exception, prompts: Sequence[Prompt], responses: Sequence[str]
) -> ContractError:
    """The response at fault is the first that raises the same error by itself."""
    for prompt, response in zip(prompts, responses, strict=True):
        try:
            list(reward([prompt], [response]))
        except Exception as alone:
            if first_line(alone) == first_line(error):
                return failure(name, error, prompt, response)
    return ContractError(
        f"{_raised(name, error)} for a batch of {len(responses)}, and for none of them alone. "
        f"The first was {quoted(prompts[0], responses[0])}. {REMEDY}"
    )


def _raised(name: str, error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]  # the command line shows no traceback
    return f"the reward {name} raised {first_line(error)[:300]} at {frame.filename}:{frame.lineno}"


def _is_finite(score: Any) -> bool:
    try:
        return math.isfinite(score) and abs(score) < 3e38  # the batch holds float32
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False
