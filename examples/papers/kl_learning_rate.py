"""A learning rate that follows the KL (Rudin et al., arXiv 2109.11978), here once an update."""

from ppo_lightning import Schedule


class FollowKL(Schedule):
    """Falls by a third above twice the target, and rises by half below half of it."""

    def __init__(self, target: float = 0.01, reach: float = 30.0) -> None:
        self.target = target
        self.reach = reach  # the rate stays within this factor of learning_rate

    def value(self, start, progress):
        return start * self.state.get("factor", 1.0)

    def adapt(self, metrics):
        factor = self.state.get("factor", 1.0)
        if metrics["policy/kl"] > 2 * self.target:
            factor /= 1.5
        elif metrics["policy/kl"] < self.target / 2:
            factor *= 1.5
        self.state["factor"] = min(max(factor, 1 / self.reach), self.reach)
