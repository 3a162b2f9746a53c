"""The plain encoders in NumPy. Each writes its ``features``, with a column for each environment."""

import numpy as np
from numpy import maximum, minimum
from torch import Tensor, nn

from ppo_lightning.agents.encoders import Damped, Flatten, OneHot
from ppo_lightning.agents.normalizer import LIMIT, Normalizer


def supports(normalizer: nn.Module, encoder: nn.Module) -> bool:
    if type(normalizer) is not Normalizer or normalizer.by_channel:
        return False
    return type(encoder) in ([OneHot] if normalizer.categorical else [Flatten, Damped])


def columns(values: Tensor, count: int) -> np.ndarray:
    """Operands of one shape skip NumPy's broadcasting machinery."""
    return values.numpy(force=True).reshape(-1, 1).repeat(count, 1)


class Numbers:
    """A ``Normalizer`` and ``Flatten``. The first layer's weights take a ``Damped``'s ``gain``."""

    def __init__(self, normalizer: Normalizer, encoder: Flatten, room: np.ndarray) -> None:
        self.features, self.gain = room[: encoder.size], getattr(encoder, "gain", 1.0)
        self.moments = None
        if moments := normalizer.moments:
            mean, std = (columns(each, room.shape[1]) for each in (moments.mean, moments.std))
            limit = np.full_like(mean, LIMIT)
            self.moments = mean, std, -limit, limit

    def write(self, values: np.ndarray) -> None:
        features = self.features
        features[...] = (values if values.ndim == 2 else values.reshape(len(values), -1)).T
        if self.moments:
            mean, std, low, high = self.moments
            features -= mean
            features /= std
            minimum(maximum(features, low, out=features), high, out=features)


class Choices:
    """``OneHot``."""

    gain = 1.0

    def __init__(self, encoder: OneHot, room: np.ndarray) -> None:
        self.element, self.code = encoder.element.numpy(), columns(encoder.code, room.shape[1])
        self.features = room[: len(self.code)]

    def write(self, values: np.ndarray) -> None:
        self.features[...] = values.reshape(len(values), -1).T[self.element] == self.code


def in_numpy(normalizer: Normalizer, encoder: nn.Module, room: np.ndarray) -> Numbers | Choices:
    """It takes the first rows of ``room`` for its features."""
    if isinstance(encoder, Flatten):
        return Numbers(normalizer, encoder, room)
    assert isinstance(encoder, OneHot)
    return Choices(encoder, room)
