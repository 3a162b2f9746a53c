"""Your own network over a graph: a graph isomorphism network (arXiv 1810.00826).

``Items`` has PyTorch Geometric's layout, so with that library the layer below is
``GINConv(mlp, eps=1)(each, items.links)``.
"""

from lightning.pytorch import Trainer
from torch import Tensor, nn

from ppo_lightning import PPO, ActorCritic, Encoder, GymRollouts, Items
from ppo_lightning.envs import JobShop
from ppo_lightning.spaces import SetEntry


class GIN(Encoder):
    def __init__(self, width: int = 16, layers: int = 2) -> None:
        super().__init__()
        self.width, self.layers = width, layers

    def build(self, entry: SetEntry) -> int:
        self.embed = nn.Linear(entry.item_size, self.width)
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(self.width, self.width), nn.ReLU()) for _ in range(self.layers)
        )
        return self.width

    def forward(self, items: Items) -> tuple[Tensor, Tensor]:
        each, (senders, receivers) = self.embed(items.values), items.links
        for mlp in self.mlps:
            # A node counts twice, or all the nodes of a clique would come out alike.
            each = mlp((2 * each).index_add(0, receivers, each[senders]))
        return each, items.mean(each)


if __name__ == "__main__":
    agent = ActorCritic(encoders={"observation": GIN()}, shared=True)
    model = PPO(agent=agent, update_epochs=1)
    data = GymRollouts(
        JobShop,
        env_kwargs={"jobs": 4, "machines": 3},
        num_envs=64,
        rollout_steps=16,
        total_steps=5_000,
    )
    Trainer(devices=1).fit(model, data)
    print(f"return {model.metrics['episode/return']:.2f}")
