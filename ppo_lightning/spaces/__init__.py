"""Spaces and their values, to and from plain data.

However deeply a space nests, the rest of the library sees a flat list of named entries, and a
value as a dict of arrays under those names.
"""

from ppo_lightning.spaces.declared import MASK, MAX_DEPTH
from ppo_lightning.spaces.entry import Entry, require_entries
from ppo_lightning.spaces.nested import Arrays, MaskSource, Spaces, Team
from ppo_lightning.spaces.pick import Pick, PickEntry
from ppo_lightning.spaces.sets import SetEntry

__all__ = [
    "MASK",
    "MAX_DEPTH",
    "Arrays",
    "Entry",
    "MaskSource",
    "Pick",
    "PickEntry",
    "SetEntry",
    "Spaces",
    "Team",
    "require_entries",
]
