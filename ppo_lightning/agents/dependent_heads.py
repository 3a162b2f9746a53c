"""Heads that see more than their own outputs: the features, the items, and earlier choices."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.agents.action_heads import ActionHeads, Drawn, Scored
from ppo_lightning.agents.encoders import Flatten, OneHot
from ppo_lightning.agents.heads import MASKED, Context, Head
from ppo_lightning.agents.items import Encoded
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import PickEntry, masks
from ppo_lightning.spaces.ragged import Cell, Ragged, cells_of, is_padded, lengths, packed

#: So many stored distributions are padded to one width at a time.
STEPS_AT_ONCE = 256
#: The limit on the log of an importance weight. Only a step that does not count reaches it.
LARGEST_LOG_WEIGHT = 20.0


class DependentHeads(ActionHeads):
    """Draws the entries in ``order``, and then the others: ``p(a) = prod_k p(a_k | a_<k)``.

    A step's distribution holds each entry's, given the choices that were made before it. So the
    log-probability is exact. Entropy and KL are exact in each entry, and sampled in the earlier
    choices, which the old policy drew. Both are unbiased, and so are their gradients::

        kl      = sum_k KL(old(. | a_<k), new(. | a_<k))
        entropy = sum_k H(new(. | a_<k)) * new(a_<k) / old(a_<k)

    The ``Pick``s' numbers come last in a distribution, item by item, so its padding is at the end.
    """

    def __init__(self, heads: Sequence[Head], order: Sequence[str]) -> None:
        super().__init__(heads)
        ordered = [at for name in order for at in _named(heads, str(name))]
        if len(set(ordered)) < len(ordered):
            raise SettingError(f"action_order={list(order)} names an entry twice; name each once")
        self.order = ordered + [at for at in range(len(heads)) if at not in ordered]
        #: For each head, those whose choices it knows.
        self.earlier = [ordered[: self.order.index(at)] for at in range(len(heads))]
        self.is_chain = any(self.earlier)
        self.picked = {at: h.entry.of for at, h in enumerate(heads) if type(h.entry) is PickEntry}
        discrete = [at for at, head in enumerate(heads) if head.entry.categorical]
        self.mask_column = {at: column for column, at in enumerate(discrete)}
        #: For each head, the earlier ones for which its mask may have an axis.
        self.mask_axes = [
            [at for at in before if at in discrete and not heads[at].shape]
            for before in self.earlier
        ]

    def build_for(self, features: int, item_features: Mapping[str, int]) -> None:
        super().build_for(features, item_features)
        self.choice_encoders: Any = nn.ModuleDict()
        self.mixers: Any = nn.ModuleDict()
        self.outputs: Any = nn.ModuleDict()
        sizes = {at: item_features[name] for at, name in self.picked.items()}
        for at in sorted({at for before in self.earlier for at in before} - sizes.keys()):
            entry = self.heads[at].entry
            encoder = self.choice_encoders[str(at)] = OneHot() if entry.categorical else Flatten()
            sizes[at] = encoder.build(entry)
        for at, before in enumerate(self.earlier):
            if before:
                inputs = features + sum(sizes[each] for each in before)
                self.mixers[str(at)] = nn.Sequential(nn.Linear(inputs, features), nn.Tanh())
                self.outputs[str(at)] = nn.Linear(features, self.input_sizes[at])

    def last_layers(self) -> list[nn.Module]:
        scores = [getattr(self.heads[at], "score", None) for at in self.picked]
        return [*self.outputs.values(), *filter(None, scores)]

    def draw(
        self,
        outputs: Tensor,
        mask: Any,
        features: Tensor,
        sets: Mapping[str, Encoded],
        generator: torch.Generator | None,
    ) -> Drawn:
        def sample(at: int, distribution: Tensor, chosen: dict[int, Tensor]) -> Tensor:
            if isinstance(mask, Ragged) and at in self.mask_column:
                self._require_fitting(at, mask, chosen, sets)
            return self.heads[at].sample(distribution, generator)

        parts, chosen = self._in_order(outputs, mask, features, sets, sample)
        kept, sent = {}, {}
        for at, (name, head) in enumerate(zip(self.names, self.heads, strict=True)):
            kept[name] = chosen[at].reshape(-1, *head.shape)
            sent[name] = head.to_environment(chosen[at]).reshape(-1, *head.shape)
        return Drawn(self._stored(self._joined(parts), sets), kept, sent)

    def score(
        self,
        outputs: Tensor,
        mask: Any,
        features: Tensor,
        sets: Mapping[str, Encoded],
        action: dict[str, Tensor],
        old: Any,
    ) -> Scored:
        shape, taken = features.shape[:-1], self._flat(action)
        outputs, features = outputs.flatten(0, -2), features.flatten(0, -2)
        parts, _ = self._in_order(outputs, mask, features, sets, lambda at, *_: taken[at])
        distribution = self._joined(parts)
        before = self.parts(self._dense(old, distribution.shape[1]))
        log_probs = [h.log_prob(*given) for h, *given in zip(self.heads, parts, taken, strict=True)]
        entropies = [head.entropy(part) for head, part in zip(self.heads, parts, strict=True)]
        for at, known in enumerate(self.earlier):
            if known:
                gaps = [log_probs[k] - self.heads[k].log_prob(before[k], taken[k]) for k in known]
                entropies[at] = entropies[at] * _sum(gaps).clamp(max=LARGEST_LOG_WEIGHT).exp()
        kls = [head.kl(*pair) for head, *pair in zip(self.heads, before, parts, strict=True)]
        totals = (_sum(terms).reshape(shape) for terms in (log_probs, entropies, kls))
        return Scored(distribution.unflatten(0, shape), *totals)

    def log_prob(self, distribution: Tensor, action: dict[str, Tensor]) -> Tensor:
        if not isinstance(distribution, Ragged):
            return super().log_prob(distribution, action)
        steps: Any = distribution.flatten()
        taken, found = self._flat(action), []
        for first in range(0, len(steps), STEPS_AT_ONCE):
            rows = slice(first, first + STEPS_AT_ONCE)
            parts = self.parts(self._dense(steps[rows], int(lengths(steps[rows]).max())))
            each = zip(self.heads, parts, taken, strict=True)
            found.append(_sum([head.log_prob(part, own[rows]) for head, part, own in each]))
        return torch.cat(found).reshape(distribution.shape)

    def kl(self, old: Any, new: Tensor) -> Tensor:
        before = self.parts(self._dense(old, new.shape[-1]).reshape(new.shape))
        each = zip(self.heads, before, self.parts(new), strict=True)
        return _sum([head.kl(*pair) for head, *pair in each])

    def _in_order(
        self,
        outputs: Tensor,
        mask: Any,
        features: Tensor,
        sets: Mapping[str, Encoded],
        choose: Callable[[int, Tensor, dict[int, Tensor]], Tensor],
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """For ``[N]`` steps: each head's distribution, and what ``choose`` took from it."""
        chunks = outputs.float().split(self.input_sizes, -1)
        widths = [sets[name].items.width for name in dict.fromkeys(self.picked.values())]
        width = reduce(torch.sym_max, widths or [0])
        parts: dict[int, Tensor] = {}
        chosen: dict[int, Tensor] = {}
        for at in self.order:
            known, own, seen = self.earlier[at], chunks[at], features
            if known:
                choices = [self._encoded(each, chosen[each], sets) for each in known]
                seen = self.mixers[str(at)](torch.cat([features, *choices], -1))
                own = own + self.outputs[str(at)](seen).float()
            context = Context(seen, {self.names[k]: chosen[k] for k in known}, sets, width)
            allowed = self._allowed(at, mask, chosen, width)
            parts[at] = self.heads[at].conditional(own, allowed, context)
            chosen[at] = choose(at, parts[at], chosen)
        return [parts[at] for at in range(len(self.names))], chosen

    def _encoded(self, at: int, choice: Tensor, sets: Mapping[str, Encoded]) -> Tensor:
        """What later heads know of a choice. Of a picked item, that is its features."""
        if at in self.picked:
            items, each, _ = sets[self.picked[at]]
            return items.packed(each).at(choice, 0)[:, 0]
        value = self.heads[at].to_environment(choice) if at in self.mask_column else choice
        return self.choice_encoders[str(at)](value)

    def _allowed(self, at: int, mask: Any, chosen: dict[int, Tensor], width: int) -> Tensor | None:
        if mask is None or at not in self.mask_column:
            return None
        if isinstance(mask, Tensor) and not isinstance(mask, Ragged):
            return mask.flatten(0, -2).split(self.mask_sizes, -1)[at]
        earlier = [chosen[each][:, 0] for each in self.mask_axes[at]]
        size = width if at in self.picked else self.mask_sizes[at]
        return masks.allowed_after(masks.columns(mask, self.mask_column[at]), earlier, size)

    def _require_fitting(
        self, at: int, mask: Ragged, chosen: dict[int, Tensor], sets: Mapping[str, Encoded]
    ) -> None:
        earlier = {}
        for each in self.mask_axes[at]:
            choice = chosen[each][:, 0]
            count = torch.full_like(choice, self.mask_sizes[each])
            count = sets[self.picked[each]].items.sizes if each in self.picked else count
            earlier[self.names[each]] = choice, count
        own = masks.columns(mask, self.mask_column[at])
        masks.require_fitting(self.heads[at].entry, own, earlier)

    def _flat(self, action: dict[str, Tensor]) -> list[Tensor]:
        pairs = zip(self.names, self.heads, strict=True)
        return [action[name].reshape(-1, head.size) for name, head in pairs]

    def _joined(self, parts: Sequence[Tensor]) -> Tensor:
        fixed = [part for at, part in enumerate(parts) if at not in self.picked]
        if self.picked:
            fixed.append(torch.stack([parts[at] for at in self.picked], -1).flatten(-2))
        return torch.cat(fixed, -1)

    def parts(self, distribution: Tensor) -> list[Tensor]:
        fixed = sum(self.distribution_sizes)
        parts = list(distribution[..., :fixed].split(self.distribution_sizes, -1))
        for number, at in enumerate(self.picked):
            parts[at] = distribution[..., fixed + number :: len(self.picked)]
        return parts

    def _stored(self, distribution: Tensor, sets: Mapping[str, Encoded]) -> Tensor:
        """Without its padding."""
        picked = [sets[name].items for name in self.picked.values()]
        if not picked or picked[0].is_padded:
            return distribution
        items = np.max([each.sizes.cpu().numpy() for each in picked], 0).clip(min=1)
        ends = sum(self.distribution_sizes) + len(picked) * items
        rows = zip(distribution.detach().cpu().numpy(), ends.tolist(), strict=True)
        return Ragged.of(
            cells_of([Cell(row[:end].copy()) for row, end in rows]), picked[0].row.device
        )

    def _dense(self, stored: Any, width: int) -> Tensor:
        """``[N, width]``, from whichever form the batch holds."""
        if isinstance(stored, Ragged) or is_padded(stored):
            return packed(stored).spread(width, MASKED)
        rows: Tensor = stored.flatten(0, -2)  # as an earlier ``score`` gave it
        return nn.functional.pad(rows, (0, width - rows.shape[1]), value=MASKED)


def _named(heads: Sequence[Head], name: str) -> list[int]:
    found = [at for at, head in enumerate(heads) if head.entry.within([name])]
    if not found:
        raise SettingError(
            f"action_order names '{name}', but the action's entries are "
            f"{[head.entry.name for head in heads]}; use those"
        )
    return found


def _sum(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
