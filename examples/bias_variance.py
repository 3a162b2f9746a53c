"""Each estimator's bias and variance, on a corridor whose true advantages are known exactly.

It needs the plots extra, and writes bias_variance.png.
"""

import matplotlib.pyplot as plt
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning import GAE, AdvantageEstimator, NStep

# Cells 0 to 7, with an exit beyond each end. A step goes left or right, and the policy tosses a
# coin. Leaving by the right earns 1, and every reward carries noise.
CELLS, GAMMA, REWARD_NOISE, CRITIC_ERROR = 8, 0.95, 0.1, 0.15
EPISODES, STEPS = 4_000, 100  # for each first cell and action


def exact_values() -> Tensor:
    """Solves ``V = r + gamma P V``. With the exits, which are worth 0, at each end."""
    moves = (torch.ones(CELLS - 1).diag(1) + torch.ones(CELLS - 1).diag(-1)) / 2
    reward = torch.eye(CELLS)[-1] / 2
    values = torch.linalg.solve(torch.eye(CELLS) - GAMMA * moves, reward)
    return torch.nn.functional.pad(values, (1, 1))


def exact_advantages() -> Tensor:
    """``[cell, action]``"""
    values, cell = exact_values(), torch.arange(1, CELLS + 1)[:, None]
    after = cell + torch.tensor([-1, 1])
    return (after == CELLS + 1) + GAMMA * values[after] - values[cell]


def episodes(critic: Tensor) -> TensorDict:
    """Rows that begin with each cell and action in turn. Only a row's first episode is read."""
    moves = torch.randint(2, (CELLS, 2, EPISODES, STEPS)) * 2 - 1
    moves[..., 0] = torch.tensor([-1, 1])[:, None]
    after = torch.arange(1, CELLS + 1)[:, None, None, None] + moves.cumsum(-1)
    before, after = (path.clamp(0, CELLS + 1) for path in (after - moves, after))
    out = (after == 0) | (after == CELLS + 1)
    steps = {
        "reward": (after == CELLS + 1) + REWARD_NOISE * torch.randn(after.shape),
        "terminated": out,
        "done": out,
        "old_value": critic[before],
        "next_value": critic[after],
    }
    return TensorDict(steps, batch_size=after.shape).reshape(-1, STEPS)


def measure(estimator: AdvantageEstimator, batch: TensorDict) -> tuple[float, float]:
    """Squared bias and variance, averaged over cells and actions."""
    # Pieces that stay in the CPU's cache are several times as fast.
    firsts = [estimator(piece)["advantage"][:, 0].clone() for piece in batch.split(1_000)]
    estimates = torch.cat(firsts).reshape(CELLS, 2, EPISODES)
    error = estimates.mean(-1) - exact_advantages()
    # An error that both actions share is a baseline, and does not bias the policy gradient.
    bias = error - error.mean(1, keepdim=True)
    return float(bias.square().mean()), float(estimates.var(-1).mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    batch = episodes(critic=exact_values() + CRITIC_ERROR * torch.randn(CELLS + 2))
    sweeps = {
        "lambda": {value: GAE(GAMMA, value) for value in (0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 1)},
        "n": {value: NStep(GAMMA, value) for value in (1, 2, 4, 8, 16, 32, 64)},
    }
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for axis, (name, estimators) in zip(axes, sweeps.items(), strict=True):
        results = [measure(estimator, batch) for estimator in estimators.values()]
        for value, (bias, variance) in zip(estimators, results, strict=True):
            print(f"{name}={value}: squared bias {bias:.1e}, variance {variance:.1e}")
        axis.plot(list(estimators), results, "o-", label=["squared bias", "variance"])
        axis.set(xlabel=name, yscale="log", xscale="log" if name == "n" else "linear")
    axes[0].set_title("GAE (TD0 at 0, MonteCarlo at 1)")
    axes[1].set_title("NStep")
    axes[0].legend()
    figure.savefig("bias_variance.png", dpi=90)
