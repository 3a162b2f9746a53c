from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.errors import SettingError
from ppo_lightning.objectives.base import Objective
from ppo_lightning.objectives.means import Mean, require_mean


class ReferenceKLLoss(Objective):
    """The KL to the starting policy as a term of the loss (GRPO, arXiv 2402.03300).

    ``loss = beta * ratio * (exp(d) - d - 1)``, where ``d = reference_log_prob - log_prob``

    Args:
        beta: The price of straying from the reference.
        weigh_by_ratio: With the ratio, the gradient is that of KL(policy, reference) without bias.
            The paper leaves it out.
        average_over: ``tokens``, ``responses``, or by a ``constant``; as the policy's loss is.
    """

    beta: Tensor
    needs_reference = True

    def __init__(
        self, beta: float = 0.04, weigh_by_ratio: bool = True, average_over: Mean = "tokens"
    ) -> None:
        super().__init__()
        require_mean(average_over)
        self.register_coefficient("beta", beta)
        self.weigh_by_ratio = weigh_by_ratio
        self.average_over = average_over

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        if "reference_log_prob" not in batch.keys():
            raise SettingError(
                "ReferenceKLLoss has no reference; add ReferencePolicy to transforms, or give a "
                "LanguageAgent reference=true"
            )
        gap = batch["reference_log_prob"] - batch["log_prob"]
        kl = gap.expm1() - gap
        if self.weigh_by_ratio:
            kl = kl * batch["log_ratio"].exp()
        return {"loss": self.beta * kl, "kl": kl}
