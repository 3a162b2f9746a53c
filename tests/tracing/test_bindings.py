import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ppo_lightning.tracing.bindings import BINDINGS, quickest


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append((operator, *copied((args, kwargs or {}))))
        return operator(*args, **kwargs or {})


def copied(nest):
    return tree_map_only(torch.Tensor, torch.clone, nest)


def arithmetic(x, y, one):
    """With the less usual arguments too: numbers, keywords, and no axes."""
    whole, rows = x.long(), torch.tensor([2, 0])
    return [
        *(x.abs().log(), x.exp().sqrt(), -x, x**2, x.max(), x.mean(dtype=torch.float64)),
        *(x + 1, whole * 0.5, whole / 2, x.add(y, alpha=2), x.sub(one, alpha=3), one * whole),
        *(x == y, x != y, x < one, x <= y, x > y, x >= one, torch.logical_and(x, y)),
        *(x.clamp(max=1), x.clamp(-one, one), x.minimum(y), x.maximum(one), x.where(x > y, one)),
        *(x.mm(y.t()), torch.addmm(one, x, y.t(), beta=2), x.index_select(0, rows), x[1]),
        *(x.sum([]), x.sum(None), x.sum(-1, keepdim=True, dtype=torch.float64), x.unbind(1)),
        *(torch.cat([x, y], 1), torch.stack([one, one]), x[None].squeeze(0), one.view([])),
        *(x.view(-1), one.expand(2, 3), x.clone().sigmoid_(), x.clone().lerp_(y, one / 4)),
        *(x.clone().copy_(whole, non_blocking=True), x.clone().masked_fill_(x > y, 0)),
    ]


def test_each_binding_runs_its_own_operator_with_the_same_arguments():
    x, y = 3 * torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    with Calls() as recorded:
        arithmetic(x, y, torch.tensor(1.0))
    assert BINDINGS.keys() <= {operator for operator, *_ in recorded.seen}
    for operator, args, kwargs in (call for call in recorded.seen if call[0] in BINDINGS):
        first, second = copied(args), copied(args)
        with Calls() as again:
            result = quickest(operator)(*first, **kwargs)
        assert [each for each, *_ in again.seen] == [operator]
        assert_close(result, operator(*second, **kwargs), rtol=0, atol=0)
