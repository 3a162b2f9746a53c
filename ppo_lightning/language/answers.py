"""Rewards that check a response against the prompt's ``answer`` column."""

import re
from decimal import Decimal

# A minus sign counts unless it follows an operand. Commas count between groups of three digits.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
# Spreadsheets and Python write some numbers with an exponent.
ANSWER = re.compile(NUMBER.pattern + r"(?:[eE][-+]?\d{1,3})?")


def last_number(prompt: str, response: str, answer: str | float) -> float:
    """1 if the last number in the response equals ``answer``, and otherwise 0."""
    expected = str(answer).strip()
    if not ANSWER.fullmatch(expected):
        raise ValueError(f"the answer {answer!r} is not a number such as -1,234.5")
    said = NUMBER.findall(response)
    return float(bool(said) and _value(said[-1]) == _value(expected))


def _value(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))
