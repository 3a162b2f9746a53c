"""A categorical critic with HL-Gauss targets (Farebrother et al., arXiv 2403.03950)."""

import torch

from ppo_lightning import ValueHead


class CategoricalValue(ValueHead):
    """Classifies the return into bins. A target outside them counts as their nearest end."""

    def __init__(self, low: float = -10.0, high: float = 10.0, bins: int = 101) -> None:
        super().__init__(outputs=bins)
        self.register_buffer("edges", torch.linspace(low, high, bins + 1))
        self.spread = 0.75 * (high - low) / bins

    def forward(self, features):
        centres = (self.edges[:-1] + self.edges[1:]) / 2
        return (self.layer(features).float().softmax(-1) * centres).sum(-1)

    def error(self, features, target):
        target = target.clamp(self.edges[0], self.edges[-1])
        shares = torch.special.ndtr((self.edges - target[..., None]) / self.spread).diff()
        shares = shares / shares.sum(-1, keepdim=True)
        return -(shares * self.layer(features).float().log_softmax(-1)).sum(-1)
