from collections.abc import Mapping

from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.errors import require_positive, require_range, warn
from ppo_lightning.objectives.base import Objective


class FixedKLLoss(Objective):
    """``loss = -ratio * advantage + beta * KL(old, new)`` (Schulman et al., arXiv 1707.06347).

    Args:
        beta: The weight of the penalty. The paper tries 0.3 to 10.
    """

    beta: Tensor

    def __init__(self, beta: float = 1.0) -> None:
        super().__init__()
        self.register_coefficient("beta", beta)

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        surrogate = batch["log_ratio"].exp() * batch["advantage"]
        return {"loss": self.beta * batch["kl"] - surrogate, "beta": self.beta.clone()}


class AdaptiveKLLoss(FixedKLLoss):
    """The KL penalty, with beta halved or doubled once per update to keep KL near a target.

    Args:
        target_kl: Beta halves below ``target_kl / 1.5`` and doubles above ``target_kl * 1.5``.
        beta: The first weight of the penalty.
        min_beta: The least that beta becomes.
        max_beta: The most that beta becomes. Reaching it gives one warning.
    """

    def __init__(
        self,
        target_kl: float = 0.01,
        beta: float = 1.0,
        min_beta: float = 1e-6,
        max_beta: float = 1e6,
    ) -> None:
        super().__init__(beta)
        require_positive("target_kl", target_kl)
        require_positive("min_beta", min_beta)
        require_range("beta", beta, min_beta, max_beta)
        self.target_kl = target_kl
        self.min_beta = min_beta
        self.max_beta = max_beta
        self._warned = False

    def adapt(self, metrics: Mapping[str, float]) -> None:
        kl, beta = metrics["policy/kl"], float(self.beta)
        if kl < self.target_kl / 1.5:
            beta /= 2
        elif kl > self.target_kl * 1.5:
            beta *= 2
        else:
            return
        self.beta.fill_(min(max(beta, self.min_beta), self.max_beta))
        # The lower bound is no fault: a run reaches it whenever its learning rate falls to 0.
        if beta > self.max_beta and not self._warned:
            self._warned = True
            warn(
                f"beta has stopped at its bound, {self.max_beta:g}, with KL at {kl:.2g} against "
                f"target_kl={self.target_kl:g}. The learning rate is probably too high."
            )
