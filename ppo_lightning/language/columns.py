"""Finding, at a run's start, the rows whose columns a reward function cannot use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ppo_lightning.errors import PPOError, SettingError, first_line, warn
from ppo_lightning.language.prompts import Prompt
from ppo_lightning.language.reward_checks import Scorer

Function = TypeVar("Function", bound=Callable[..., Any])

TRIED_ON_EVERY_PROMPT: list[Callable[..., Any]] = []


def tried_on_every_prompt(function: Function) -> Function:
    """For a reward that costs nothing, so that a bad row stops a run at its start."""
    TRIED_ON_EVERY_PROMPT.append(function)
    return function


def require_usable(name: str, reward: Scorer, prompts: Sequence[Prompt]) -> None:
    for prompt in prompts:
        outcome = _outcome(reward, prompt)
        if isinstance(outcome, BaseException):
            raise SettingError(
                f"{prompt.place}: {name} cannot use this row ({first_line(outcome)[:300]}); "
                "correct or remove it"
            ) from outcome


def report_blanks(
    name: str, reward: Scorer, column: str, blank: Sequence[Prompt], whole: Sequence[Prompt]
) -> None:
    """The reward may mean to decline rows that are ``blank`` in a column, so one is tried."""
    outcome = _outcome(reward, blank[0])
    if outcome is None:
        return
    # If it also fails on a whole row, the empty response was the cause.
    failed = isinstance(outcome, BaseException)
    if failed and whole and not isinstance(_outcome(reward, whole[0]), BaseException):
        raise SettingError(
            f"{blank[0].place}: '{column}' is empty, and {name} needs it "
            f"({first_line(outcome)[:300]}); fill it in, or remove the row"
        ) from outcome
    warn(
        f"'{column}' is empty in {len(blank):,} of the prompts, first at {blank[0].place}, and "
        f"{name} does not decline them. Fill them in, or have it give None for them."
    )


def _outcome(reward: Scorer, prompt: Prompt) -> Any:
    """The score of an empty response, or what was raised for it."""
    try:
        return next(iter(reward([prompt], [""])))
    except PPOError as error:
        return error.__cause__ or error
    except Exception as error:
        return error
