"""The hidden layers of the built-in actor and critic."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from torch import nn

from ppo_lightning.runtime.capacity import require_memory

Activation = Literal["tanh", "relu", "elu", "gelu", "silu"]
ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


def mlp(
    inputs: int, sizes: Sequence[int], activation: Activation, layer_norm: bool = False
) -> nn.Sequential:
    shapes = list(pairwise([inputs, *sizes]))
    # Four floats a weight: itself, its gradient, and Adam's two moments.
    needed = 16 * sum(before * after for before, after in shapes)
    require_memory(needed, f"a network with the hidden sizes {sizes}", "use narrower layers")
    layers = nn.Sequential()
    for before, after in shapes:
        layers.append(nn.Linear(before, after))
        if layer_norm:
            layers.append(nn.LayerNorm(after))
        layers.append(ACTIVATIONS[activation]())
    return layers
