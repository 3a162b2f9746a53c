"""Rewards that check a response against the prompt's ``answer`` column."""

import re
from decimal import Decimal
from fractions import Fraction

from ppo_lightning.language.columns import tried_on_every_prompt

# What stands between groups of three digits: a comma, as LaTeX writes it too, or a narrow space.
GROUPING = r",|\{,\}|,\\!|\\,|[\u2009\u202f]"
DECIMAL = (
    rf"(?:(?:\d{{1,3}}(?:(?:{GROUPING})\d{{3}})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.)])\.\d+)"
    r"(?:[eE][-+]?\d{1,3}(?!\d))?"
)
MINUS = r"[-\u2212\u2013]"
NUMBER = re.compile(
    rf"""
    (?P<minus>(?<![\w)}}]){MINUS}(?:\\?[$€£])?)?  # a sign, unless it follows an operand
    (?:
        (?:(?P<whole>\d+)(?:\ |(?=\\)))?  # as in 2 1/2
        (?:
            (?P<top>{DECIMAL})\ ?/\ ?(?P<bottom>{DECIMAL})
            | \\[dt]?frac\{{(?P<above>{MINUS}?{DECIMAL})\}}\{{(?P<below>{DECIMAL})\}}
        )
        | (?P<plain>{DECIMAL})
    )
    """,
    re.VERBOSE,
)


@tried_on_every_prompt
def last_number(prompt: str, response: str, answer: str | float) -> float:
    """1 if the last number in the response equals ``answer``, and otherwise 0."""
    written = NUMBER.fullmatch(str(answer).strip())
    expected = None if written is None else _value(written)
    if expected is None:
        raise ValueError(f"the answer {answer!r} is not a number such as -1,234.5 or 1/2")
    said = list(NUMBER.finditer(response))
    return float(bool(said) and _value(said[-1]) == expected)


def _value(number: re.Match[str]) -> Fraction | None:
    top = _decimal(number["plain"] or number["top"] or number["above"])
    bottom = _decimal(number["bottom"] or number["below"] or "1")
    if bottom == 0:
        return None
    size = _decimal(number["whole"] or "0") + top / bottom
    return -size if number["minus"] else size


def _decimal(text: str) -> Fraction:
    return Fraction(Decimal(re.sub(MINUS, "-", re.sub(r"[,{}\\!\s]", "", text))))
