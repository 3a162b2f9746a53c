import numpy as np
import pytest
import torch
from helpers import assert_same_run, cli, finish, fit, rows, small_data, start
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, seed_everything
from torch.distributions import Categorical, Normal, kl_divergence

from ppo_lightning import TRPO, ActorCritic
from ppo_lightning.updates.trust_region import conjugate_gradient

SHORT = ["fit", "--config=trpo", "--seed_everything=1", "--data.num_envs=2"]
SHORT += ["--data.rollout_steps=16", "--model.minibatch_size=16", "--report=false"]


@given(st.integers(1, 6), st.integers(0, 1000))
def test_conjugate_gradient_solves_a_linear_system(size, seed):
    root = torch.randn(size, size + 1, generator=torch.Generator().manual_seed(seed)).double()
    matrix, target = root @ root.T + torch.eye(size), root[:, 0]
    solution = conjugate_gradient(lambda vector: matrix @ vector, target, size)
    torch.testing.assert_close(solution, torch.linalg.solve(matrix, target), atol=1e-5, rtol=0)


class Moves(Callback):
    """The mean KL of each update, by torch's own distributions."""

    def __init__(self):
        self.kls = []

    @torch.no_grad()
    def policy(self, agent, batch):
        features, _ = agent.actor_tower({"observation": batch["observation"].flatten(0, 1)}, None)
        outputs = agent.actor_output(features)
        deviations = [p for name, p in agent.named_parameters() if "log_std" in name]
        return Normal(outputs, deviations[0].exp()) if deviations else Categorical(logits=outputs)

    def on_train_batch_start(self, trainer, pl_module, batch, *_):
        self.before = self.policy(pl_module.agent, batch)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, *_):
        self.kls.append(
            float(kl_divergence(self.before, self.policy(pl_module.agent, batch)).mean())
        )


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("max_kl", [0.002, 0.3])
@pytest.mark.parametrize("shared", [False, True])
def test_every_step_keeps_its_kl_constraint_and_uses_most_of_it(env, max_kl, shared):
    seed_everything(0, verbose=False)
    agent, moves = ActorCritic(shared=shared, normalize_observations=False), Moves()
    model = TRPO(agent=agent, max_kl=max_kl, damping=0.01, update_epochs=2)
    history = fit(model, small_data(env, rollouts=6, rollout_steps=64), callbacks=[moves])
    assert max(moves.kls) <= max_kl * 1.001 and np.median(moves.kls) > max_kl / 3
    assert [row["policy/kl"] for row in history] == pytest.approx(moves.kls, rel=0.01)


def test_it_resumes_exactly_and_runs_in_bf16():
    for run, steps in (("whole", 128), ("broken", 64), ("broken", 128)):
        assert cli(*SHORT, f"--run_dir={run}", f"--data.total_steps={steps}", "--resume=auto") == 0
    assert_same_run("whole", "broken")
    flags = ["--run_dir=half", "--data.total_steps=128", "--trainer.precision=bf16-mixed"]
    assert cli(*SHORT, *flags) == 0
    assert 0 < max(float(row["policy/kl"]) for row in rows("half")) <= 0.0101


def test_two_processes_take_the_same_step():
    flags = ["--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.accelerator=cpu"]
    flags += ["--trainer.callbacks=user_parts.SaveEachRank", "--data.total_steps=256"]
    finish(start(*SHORT, *flags, "--run_dir=run"))
    first, second = (torch.load(f"run/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert 0 < max(float(row["policy/kl"]) for row in rows("run")) <= 0.01
