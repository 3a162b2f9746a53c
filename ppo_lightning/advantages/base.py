from abc import ABC, abstractmethod

from tensordict import TensorDict

from ppo_lightning.component import Component
from ppo_lightning.errors import require_range


class AdvantageEstimator(Component, ABC):
    """Turns rewards and values into ``advantage`` and ``value_target``.

    Keep no state in ``forward``: with ``recompute_advantages`` it runs again before each later
    epoch. Any other keys that it adds are refreshed then too.

    Args:
        gamma: The discount. A reward ``1 / (1 - gamma)`` steps away counts about a third.
    """

    #: Whether it reads ``old_value`` and ``next_value``, and so needs a critic.
    needs_values = True
    #: Whether it reads ``log_ratio``, which is 0 until ``recompute_advantages`` runs it again.
    needs_log_ratio = False

    def __init__(self, gamma: float = 0.99) -> None:
        super().__init__()
        require_range("gamma", gamma, 0, 1)
        self.gamma = gamma

    @abstractmethod
    def forward(self, batch: TensorDict) -> TensorDict:
        """Return the batch with ``advantage`` and ``value_target``. It may narrow ``valid``."""
