"""Phasic Policy Gradient (Cobbe et al., arXiv 2009.04416).

After every few rollouts, an auxiliary phase fits the critic to them again, and also a second value
that is read from the actor's features. A KL penalty holds the policy still meanwhile.
"""

import torch

from ppo_lightning import PPO, Learner, NormalizedValue, Objective, ValueLoss


class JointLoss(Objective):
    """``loss = (the actor's value - value_target)**2 / 2 + clone * KL(old, new)``"""

    def __init__(self, features: int, clone: float = 1.0) -> None:
        super().__init__()
        self.register_coefficient("clone", clone)
        self.head = NormalizedValue()
        self.head.build(features)

    def before_update(self, batch):
        self.head.before_update(batch["value_target"].flatten())

    def forward(self, batch):
        error = self.head.error(batch["features"], batch["value_target"])
        return {"loss": error / 2 + self.clone * batch["kl"], "kl": batch["kl"]}


class PPG(PPO):
    def __init__(self, every: int = 8, epochs: int = 6, features: int = 64, **kwargs) -> None:
        """``features`` is the width of the actor's last layer."""
        super().__init__(**kwargs)
        self.every, self.recent = every, []
        objectives = {"joint": JointLoss(features), "critic": ValueLoss()}
        self.auxiliary = Learner(objectives, trains="agent", epochs=epochs)

    def conclude(self, batch, update_metrics, adapt):
        self.recent.append(batch.clone())
        if len(self.recent) >= self.every:
            steps, self.recent = torch.cat(self.recent), []
            with torch.no_grad():  # the policy to hold to is the present one
                now = self.agent(self.samples(steps)).reshape(steps.shape)
            self.auxiliary.fit(steps.set("old_distribution", now["distribution"]))
        super().conclude(batch, update_metrics, adapt)
