"""Fixed shapes for a traced update, where a rollout holds sets or graphs."""

from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.spaces.ragged import Ragged, lengths, padded

NARROWEST = 8
#: A sample that is more than this many times the mean in size would make padding the main cost.
UNUSUAL = 4


class Padding:
    """Pads minibatches to powers of two, so that most new sizes meet a graph that is compiled.

    The widths follow from the rollout alone, so a resumed run pads alike.
    """

    def __init__(self, samples: TensorDict) -> None:
        self.columns = columns = ragged_columns(samples)
        self.others = samples.exclude(*columns)
        self.widths: dict[Any, list[int]] = {}
        self.fits = np.ones(len(next(iter(columns.values()))), bool)
        for key, column in columns.items():
            sizes = lengths(column)
            sizes = sizes.reshape(len(sizes), -1, sizes.shape[-1]).max(1)
            self.widths[key] = [_width(part) for part in sizes.T]
            self.fits &= (sizes <= self.widths[key]).all(1)

    def of(self, indices: Tensor) -> dict[tuple[str, ...], Tensor] | None:
        """None for a minibatch with an unusually large sample, which is better left as it is."""
        if not self.fits[indices.cpu().numpy()].all():
            return None
        found: dict[tuple[str, ...], Tensor] = {}
        for key, column in self.columns.items():
            path = key if isinstance(key, tuple) else (key,)
            own: Any = column[indices]
            found |= {(*path, name): v for name, v in padded(own, self.widths[key]).items()}
        return found


def ragged_columns(batch: TensorDict) -> dict[Any, Ragged]:
    return {key: column for key, column in batch.items(True, True) if isinstance(column, Ragged)}


def _width(sizes: np.ndarray) -> int:
    usual = int(sizes[sizes <= max(NARROWEST, UNUSUAL * sizes.mean())].max())
    return max(NARROWEST, 1 << (usual - 1).bit_length())
