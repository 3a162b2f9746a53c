import logging
from functools import partial
from pathlib import Path

import pytest
import torch
from auxiliary_head import RewardPredictingAgent, RewardPrediction
from custom_agent import LinearAgent
from custom_estimator import BoundedGAE
from custom_objective import QuadraticPenalty
from helpers import fit, small_data, small_ppo
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch._inductor import config as inductor_config
from torch.testing import assert_close
from user_parts import Returns

from ppo_lightning import AdaptiveKLLoss, Linear, Objective
from ppo_lightning.algorithms import planning
from ppo_lightning.envs import Pendulum
from ppo_lightning.errors import SettingError


def train(compile, data=None, callbacks=(), **settings):
    model = small_ppo(compile=compile, **settings)
    return model, fit(model, data or small_data(rollouts=3), callbacks)


def assert_same_training(first, second):
    (a, a_rows), (b, b_rows) = first, second
    close = {"atol": 2e-5, "rtol": 1e-3}
    assert_close(a.state_dict(), b.state_dict(), **close)
    assert_close(*(m.trainer.optimizers[0].state_dict()["state"] for m in (a, b)), **close)
    assert a.global_step == b.global_step == 12
    for rows in zip(a_rows, b_rows, strict=True):
        assert_close(*({k: v for k, v in row.items() if "time/" not in k} for row in rows), **close)


def test_the_compiled_step_equals_eager_with_users_parts(caplog):
    """It goes all the way to C++, for the rollout too. Other tests only trace."""

    def run(compile):
        return train(
            compile,
            small_data(Pendulum, 3, rollout_steps=15),  # an even number would be unrolled
            agent=RewardPredictingAgent(hidden_sizes=[16]),
            estimator=BoundedGAE(),
            policy_loss=AdaptiveKLLoss(),
            extra_objectives={"reward": RewardPrediction(), "drift": QuadraticPenalty()},
            schedules={"learning_rate": Linear(), "value_loss/weight": Linear()},
            critic_warmup_steps=30,
            minibatch_size=15,
        )

    with caplog.at_level(logging.INFO):
        compiled = run(True)
    assert "not compiled" not in caplog.text and "eagerly" not in caplog.text
    assert compiled[0].update.description == "compiled step"
    assert_same_training(compiled, run(False))
    caplog.clear()
    with caplog.at_level(logging.INFO):
        loaded = run(True)[0]
    assert "Compiling" not in caplog.text and loaded.update.description == "compiled step"
    torch.testing.assert_close(loaded.state_dict(), compiled[0].state_dict(), rtol=0, atol=0)
    assert compiled[0].extra_objectives["reward"].log_weight < 0
    untrained = small_ppo(agent=RewardPredictingAgent(hidden_sizes=[16]))
    untrained.build(small_data("Pendulum-v1"))
    assert not torch.equal(compiled[0].agent.reward_head.weight, untrained.agent.reward_head.weight)


class Norms(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.seen.append(
            torch.nn.utils.get_total_norm([p.grad for p in pl_module.parameters()]).item()
        )


@pytest.mark.parametrize("reason", ["optimiser", "hook"])
def test_another_optimiser_or_a_hook_selects_the_compiled_gradient(reason, traced_only):
    norms = Norms()
    settings = (
        {"optimizer": torch.optim.RMSprop} if reason == "optimiser" else {"callbacks": [norms]}
    )
    compiled = train(True, agent=LinearAgent(), **settings)
    assert compiled[0].update.description == "compiled gradient"
    assert len(norms.seen) == (12 if reason == "hook" else 0)
    assert_same_training(compiled, train(False, agent=LinearAgent(), **settings))


def test_the_traced_step_takes_a_beta_of_zero():
    optimizer = partial(torch.optim.Adam, betas=(0.0, 0.99))
    traced = train("traced", agent=LinearAgent(), optimizer=optimizer)
    assert traced[0].update.description == "traced step"
    assert_same_training(traced, train(False, agent=LinearAgent(), optimizer=optimizer))


class Tied(LinearAgent):
    """Two layers hold one weight, and one layer has two names."""

    def build(self, spaces, *, critic):
        super().build(spaces, critic=critic)
        first, second = nn.Linear(4, 4), nn.Linear(4, 4)
        second.weight = first.weight
        self.policy = nn.Sequential(first, second, first, self.policy)


def test_tied_weights_get_the_gradient_of_each_use(traced_only):
    compiled = train(True, agent=Tied())
    assert compiled[0].update.description == "compiled step"
    assert_same_training(compiled, train(False, agent=Tied()))


def test_stock_callbacks_work_on_the_compiled_step(traced_only):
    saving = ModelCheckpoint("kept", monitor="env_steps", mode="max", save_top_k=-1)
    stopping = EarlyStopping("episode/return", mode="max", stopping_threshold=1)
    model = small_ppo(agent=LinearAgent(), compile=True)
    data = small_data(rollouts=9)
    history = fit(model, data, [saving, stopping], enable_checkpointing=True)
    assert model.update.description == "compiled step"
    assert ["episode/return" in row for row in history] == [False] * (len(history) - 1) + [True]
    assert len(list(Path("kept").iterdir())) == len(history) < 9


def test_early_stopping_waits_for_the_first_episode():
    stopping = EarlyStopping("episode/return", mode="min", stopping_threshold=0)
    data = small_data("Pendulum-v1", rollouts=9, env_kwargs={"max_episode_steps": 40})
    assert len(fit(small_ppo(), data, [stopping])) == 3


def untraceable():
    return Returns(lambda b: {"loss": -b["log_prob"] * (1 if b["advantage"].mean() > 0 else 2)})


def test_auto_falls_back_in_one_line_when_a_part_does_not_trace(caplog):
    with caplog.at_level(logging.INFO):
        fallen = train("auto", agent=LinearAgent(), policy_loss=untraceable())
    (line,) = (message for message in caplog.messages if "runs eagerly" in message)
    assert "\n" not in line
    assert_same_training(fallen, train(False, agent=LinearAgent(), policy_loss=untraceable()))
    with pytest.raises(SettingError, match="compile=true, but"):
        train(True, agent=LinearAgent(), policy_loss=untraceable())


def test_without_a_compiler_the_graph_runs_as_it_is(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # monkeypatch would leave this setting deleted, and later tests could not compile.
    no_compiler = inductor_config.patch({"cpp.cxx": ("no-such-compiler",)})
    with no_compiler, caplog.at_level(logging.INFO):
        fallen = train(True, agent=LinearAgent(), entropy=None)
    assert fallen[0].update.description == "traced step"
    assert caplog.text.count("traced and not compiled") == 1
    assert_same_training(fallen, train(False, agent=LinearAgent(), entropy=None))


def test_a_short_run_is_traced_and_a_long_one_compiled(monkeypatch, traced_only):
    short = train("auto")
    monkeypatch.setattr(planning, "STEPS_THAT_REPAY_COMPILING", 12)
    assert short[0].update.description == "traced step"
    assert train("auto")[0].update.description == "compiled step"
    assert_same_training(short, train(False))


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "scaled"])
def test_gradients_are_clipped_at_their_true_size(precision):
    norms, model = Norms(), small_ppo(max_grad_norm=0.01)
    scaled = {
        "plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))]
    }
    row = fit(
        model,
        small_data(),
        [norms],
        **(scaled if precision == "scaled" else {"precision": precision}),
    )[0]
    assert norms.seen == pytest.approx([0.01] * 8, rel=1e-3)
    unclipped = Norms()
    fit(small_ppo(max_grad_norm=None), small_data(), [unclipped])
    assert row["update/gradient_norm"] == pytest.approx(sum(unclipped.seen[:4]) / 4, rel=0.1)


class Fading(Objective):
    """Its weight is a Python number, which the compiled code holds as a constant."""

    def __init__(self):
        super().__init__()
        self.strength = 1.0

    def forward(self, batch):
        return {"loss": -self.strength * batch["log_ratio"].exp() * batch["advantage"]}

    def adapt(self, metrics):
        self.strength = -1.0


def test_a_python_attribute_changed_between_updates_reaches_the_compiled_step(traced_only):
    def run(compile):
        settings = {"agent": LinearAgent(), "entropy": None, "recompute_advantages": True}
        return train(compile, policy_loss=Fading(), **settings)

    assert_same_training(run(True), run(False))
