"""The head of a ``Pick``."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ppo_lightning.agents.heads import MASKED, Categorical, Context
from ppo_lightning.spaces import PickEntry


class Pointer(Categorical):
    """Scores each item against the whole state, as in a pointer network (arXiv 1506.03134).

    ``logit = score(relu(key(item) + query))``, where the actor's outputs are the query. Its
    distribution is as wide as the batch's largest set, and is ``MASKED`` past each set's end.
    """

    def __init__(self, entry: PickEntry, width: int = 64) -> None:
        super().__init__(entry)
        self.of, self.input_size, self.distribution_size = entry.of, width, 0

    def build_for(self, features: int, item_features: Mapping[str, int]) -> None:
        self.key = nn.Linear(item_features[self.of], self.input_size)
        self.score = nn.Linear(self.input_size, 1, bias=False)

    def conditional(self, outputs: Tensor, mask: Tensor | None, context: Context) -> Tensor:
        items, each, _ = context.sets[self.of]
        query = outputs.index_select(0, items.row.clamp(max=outputs.shape[0] - 1))
        scores = self.score((self.key(each) + query).relu()).float()[:, 0]
        return self(items.packed(scores).spread(context.width, MASKED), mask)

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = outputs if mask is None else torch.where(mask, outputs, MASKED)
        # A row that is only padding has nothing to pick, and must not depend on the width either.
        return torch.where(logits > MASKED / 2, logits.log_softmax(-1), MASKED)

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        chosen = action == torch.arange(distribution.shape[-1], device=action.device)
        return torch.where(chosen, distribution, 0).sum(-1)

    def _by_element(self, values: Tensor) -> Tensor:
        return values[..., None, :]
