"""How much of a rollout goes through a network at once."""

from collections.abc import Iterable

from ppo_lightning.spaces import Entry

# About how many observed numbers go through a network at once when it reads a whole rollout.
NUMBERS_PER_PIECE = 4_000_000


def steps_per_piece(entries: Iterable[Entry]) -> int:
    """A choice counts as its one-hot features, such as one for each agent of a game."""
    widths = (sum(entry.choices) if entry.categorical else entry.size for entry in entries)
    return max(1, NUMBERS_PER_PIECE // sum(widths))
