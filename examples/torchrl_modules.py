"""Train TorchRL's own actor and critic, and give the result back to a TorchRL environment.

python torchrl_modules.py
ppo-lightning fit --config cartpole --model.agent=TorchRLAgent \
  --model.agent.actor=torchrl_modules.Actor --model.agent.critic=torchrl_modules.Critic
"""

from lightning.pytorch import Trainer
from tensordict.nn import TensorDictModule
from torchrl.envs import GymEnv
from torchrl.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator

from ppo_lightning import PPO, GymRollouts, TorchRLAgent, load_policy, run_folder


class Actor(ProbabilisticActor):
    def __init__(self):
        logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
        super().__init__(logits, in_keys=["logits"], distribution_class=OneHotCategorical)


class Critic(ValueOperator):
    def __init__(self):
        super().__init__(MLP(4, 1, num_cells=[64, 64]))


if __name__ == "__main__":
    # Instances train too. Classes let the checkpoint rebuild them.
    model = PPO(agent=TorchRLAgent(Actor, Critic))
    Trainer(**run_folder("runs/torchrl")).fit(model, GymRollouts("CartPole-v1", total_steps=5_000))

    env = GymEnv("CartPole-v1")
    episode = env.rollout(500, load_policy("runs/torchrl").to_torchrl(env))
    print(f"The greedy policy lasts {len(episode)} steps.")
