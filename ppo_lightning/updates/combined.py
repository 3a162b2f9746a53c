from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

#: The key under which a group says whose it is.
OWNER = "optimizer"


class CombinedOptimizer(Optimizer):
    """Several optimisers that step as one, such as Muon for the matrices and Adam for the rest.

    Args:
        optimizers: Each with parameters of its own. A group that is added later is the last one's.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        for number, optimizer in enumerate(self.optimizers):
            for group in optimizer.param_groups:
                group[OWNER] = number
        super().__init__([group for each in self.optimizers for group in each.param_groups], {})
        self.defaults = self.optimizers[-1].defaults | {OWNER: len(self.optimizers) - 1}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = None if closure is None else closure()
        for number, optimizer in enumerate(self.optimizers):
            # The groups and the state are kept here, where loading a checkpoint replaces them.
            optimizer.param_groups = [each for each in self.param_groups if each[OWNER] == number]
            optimizer.state = self.state
            optimizer.step()
        return result

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"optimizers": self.optimizers}
