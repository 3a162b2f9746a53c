"""An agent from nothing: linear, for a vector observation and a Discrete action."""

from lightning.pytorch import Trainer
from torch import nn

from ppo_lightning import PPO, Agent, Decision, GymRollouts
from ppo_lightning.testing import check_agent


class LinearAgent(Agent):
    def build(self, spaces, *, critic):
        size = spaces.observation[0].size
        self.policy, self.critic = nn.Linear(size, spaces.action[0].choices[0]), nn.Linear(size, 1)

    def act(self, observation, mask, state, generator):
        logits = self.policy(observation["observation"]).log_softmax(-1)
        if generator is None:
            action = logits.argmax(-1)
        else:
            action = logits.exp().multinomial(1, generator=generator)[:, 0]
        return Decision({"action": action}, {"action": action, "old_logits": logits}, state)

    def annotate(self, batch):
        batch["old_log_prob"] = batch["old_logits"].gather(-1, batch["action"][..., None])[..., 0]
        batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch):
        now, following = self.critic(batch["observation"]), self.critic(batch["next_observation"])
        return now[..., 0], following[..., 0]

    def score(self, batch):
        old, new = batch["old_logits"], self.policy(batch["observation"]).log_softmax(-1)
        batch["log_prob"] = new.gather(-1, batch["action"][..., None])[..., 0]
        batch["entropy"] = -(new.exp() * new).sum(-1)
        batch["kl"] = (old.exp() * (old - new)).sum(-1)
        batch["value"] = self.critic(batch["observation"])[..., 0]
        return batch

    def critic_parameters(self):
        return self.critic.parameters()


if __name__ == "__main__":
    data = GymRollouts("CartPole-v1", total_steps=5_000)
    check_agent(LinearAgent(), data)
    model = PPO(agent=LinearAgent(), learning_rate=0.01)
    Trainer(devices=1, logger=False, enable_checkpointing=False).fit(model, data)
