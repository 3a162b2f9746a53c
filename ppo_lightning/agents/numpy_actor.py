"""Acting with a small MLP in NumPy, where torch's cost per call would outweigh the arithmetic."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy import maximum, minimum
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents import numpy_encoders
from ppo_lightning.agents.continuous_heads import Gaussian
from ppo_lightning.agents.heads import Categorical
from ppo_lightning.agents.normalizer import Normalizer
from ppo_lightning.batch import pack
from ppo_lightning.spaces import Arrays

ACTIVATIONS: dict[type[nn.Module], Callable[..., Any]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x, out: maximum(x, 0, out=out),
}
#: The normaliser and the encoder of each entry that the first layer reads.
Inputs = Mapping[str, tuple[Normalizer, nn.Module]]


def supports(inputs: Inputs, layers: list[nn.Module], head: nn.Module) -> bool:
    """Whether these are plain encoders, linear layers and activations, before a plain head."""
    linear, activations = layers[::2], layers[1::2]
    return (
        all(numpy_encoders.supports(*pair) for pair in inputs.values())
        and all(type(layer) is nn.Linear and layer.bias is not None for layer in linear)
        and all(type(layer) in ACTIVATIONS for layer in activations)
        and (
            (type(head) is Gaussian and head.entry.dtype.kind == "f")
            or (type(head) is Categorical and head.entry.shape == ())
        )
    )


class NumpyActor:
    """Noise is drawn once per rollout, and distributions are built afterwards in one pass.

    Its arrays have a column for each environment. A layer's inputs end in a row of ones, so that
    the product adds the bias.
    """

    def __init__(
        self,
        inputs: Inputs,
        layers: list[Any],
        head: Gaussian | Categorical,
        steps: int,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> None:
        self.head, self.state, self.name = head, state, head.entry.name
        num_envs = len(state)
        weights = [np.c_[_array(layer.weight), _array(layer.bias)] for layer in layers[::2]]
        values = [np.ones((weight.shape[1], num_envs), np.float32) for weight in weights]

        self.encoders, start = [], 0
        for name, (normalizer, encoder) in inputs.items():
            own = numpy_encoders.in_numpy(normalizer, encoder, values[0][start:])
            weights[0][:, start : start + len(own.features)] *= own.gain
            self.encoders.append((name, own.write))
            start += len(own.features)
        activations = [ACTIVATIONS[type(layer)] for layer in layers[1::2]]
        results = [each[:-1] for each in values[1:]]
        self.hidden = list(zip(weights[:-1], values[:-1], results, activations, strict=True))
        self.last = values[-1].T, weights[-1].T.copy()

        shape = (steps, num_envs, len(weights[-1]))
        self.outputs, self.noise = np.empty(shape, np.float32), np.zeros(shape, np.float32)
        if generator is not None:
            self.noise = head.noise(shape, generator).numpy()
        self.action_shape = (num_envs, *head.entry.shape)
        self.bounds: list[np.ndarray] | None = None
        offsets = self.noise
        if isinstance(head, Gaussian):
            offsets = self.noise * _array(head.scale) + _array(head.center)
            limits = head.scale, head.low, head.high
            scale, *self.bounds = (np.tile(_array(each), (num_envs, 1)) for each in limits)
            self.scale = None if (scale == 1).all() else scale
        else:
            self.first_choice = int(head.entry.low)
        self.steps = zip(self.outputs, offsets, strict=True)

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        for name, write in self.encoders:
            write(observation[name])
        for weight, values, result, activation in self.hidden:
            activation(weight.dot(values, result), result)
        (features, weight), (output, offset) = self.last, next(self.steps)
        features.dot(weight, output)

        if self.bounds is None:
            choice = (output + offset).argmax(1)
            return {self.name: choice + self.first_choice if self.first_choice else choice}
        (low, high), scale = self.bounds, self.scale
        action = minimum(maximum((output if scale is None else output * scale) + offset, low), high)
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


def _array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)
