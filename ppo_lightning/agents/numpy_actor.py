"""Acting with a small MLP in NumPy, where torch's cost per call would outweigh the arithmetic."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents.continuous_heads import Gaussian
from ppo_lightning.agents.heads import Categorical
from ppo_lightning.agents.normalizer import LIMIT
from ppo_lightning.batch import pack
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.spaces import Arrays

ACTIVATIONS: dict[type[nn.Module], Callable[..., Any]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x, out: np.maximum(x, 0, out=out),
}


def supports(layers: list[nn.Module], head: nn.Module) -> bool:
    """Whether these are plain linear layers and activations, before a head written out here."""
    linear, activations = layers[::2], layers[1::2]
    return (
        all(type(layer) is nn.Linear and layer.bias is not None for layer in linear)
        and all(type(layer) in ACTIVATIONS for layer in activations)
        and (
            (type(head) is Gaussian and head.entry.dtype.kind == "f")
            or (type(head) is Categorical and head.entry.shape == ())
        )
    )


class NumpyActor:
    """Noise is drawn once per rollout, and distributions are built afterwards in one pass."""

    def __init__(
        self,
        moments: RunningMoments | None,
        layers: list[Any],
        head: Gaussian | Categorical,
        steps: int,
        state: Tensor,
        generator: torch.Generator | None,
        input_gain: float = 1.0,
    ) -> None:
        self.head, self.state, self.name = head, state, head.entry.name
        num_envs = len(state)

        def rows(values: Tensor) -> np.ndarray:
            # Operands of one shape skip NumPy's broadcasting machinery.
            return values.numpy(force=True).reshape(1, -1).repeat(num_envs, 0)

        self.moments = None
        if moments:
            mean = rows(moments.mean)
            limit = np.full(mean.shape, LIMIT, np.float32)
            self.moments = mean, rows(moments.std), -limit, limit
        weights = [
            (layer.weight.numpy(force=True).T.copy(), rows(layer.bias)) for layer in layers[::2]
        ]
        weights[0][0][:] *= input_gain
        activations = [ACTIVATIONS[type(layer)] for layer in layers[1::2]]
        self.hidden = list(zip(weights[:-1], activations, strict=True))
        self.last = weights[-1]
        self.outputs = np.empty((steps, *self.last[1].shape), np.float32)
        shape = self.outputs.shape
        self.noise = (
            np.zeros(shape, np.float32)
            if generator is None
            else head.noise(shape, generator).numpy()
        )
        self.steps = zip(self.outputs, self.noise, strict=True)
        self.action_shape = (num_envs, *head.entry.shape)
        self.bounds = None
        if isinstance(head, Gaussian):
            self.bounds = [rows(each) for each in (head.scale, head.center, head.low, head.high)]
        else:
            self.first_choice = int(head.entry.low)

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        (x,) = observation.values()
        if self.moments:
            mean, std, low, high = self.moments
            x = x - mean
            x /= std
            np.minimum(np.maximum(x, low, out=x), high, out=x)
        for (weight, bias), activation in self.hidden:
            x = x.dot(weight)
            x += bias
            activation(x, x)
        output, noise = next(self.steps)
        noisy = np.add(x.dot(self.last[0]), self.last[1], output) + noise

        if self.bounds is None:
            choice = noisy.argmax(1)
            return {self.name: choice + self.first_choice if self.first_choice else choice}
        scale, center, low, high = self.bounds
        action = np.minimum(np.maximum(noisy * scale + center, low), high)
        return {self.name: action.reshape(self.action_shape)}

    def finish(self) -> tuple[TensorDict, Tensor]:
        outputs = self.outputs.swapaxes(0, 1).copy()
        noisy = np.add(outputs, self.noise.swapaxes(0, 1), order="C")
        shape = outputs.shape[:2]
        action = (
            noisy.argmax(-1)
            if self.bounds is None
            else noisy.reshape(shape + self.head.entry.shape)
        )
        record = {
            "action": pack({self.name: torch.from_numpy(action)}, "action", shape),
            "old_distribution": self.head(torch.from_numpy(outputs), None),
        }
        return TensorDict(record, shape), self.state
