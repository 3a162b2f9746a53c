"""A learner of the user's own, several optimisers, torch's schedulers, and components' hooks."""

import copy
from functools import partial

import pytest
import torch
from helpers import fit, small_data, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from tensordict import TensorDict
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

from ppo_lightning import (
    GAE,
    PPO,
    TRPO,
    ActorCritic,
    Learner,
    Linear,
    Objective,
    PPOError,
    Stream,
    TorchSchedule,
    Transform,
    ValueLoss,
)


class Line(Objective):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(self.layer.weight)

    def forward(self, batch):
        guess = self.layer(batch["x"][..., None])[..., 0]
        return {"loss": (guess.float() - 1).square(), "bits": torch.tensor(8 * guess.itemsize)}


class Fitting(Transform):
    def __init__(self, **settings):
        super().__init__()
        self.learner = Learner({"line": Line()}, **{"minibatch_size": 8} | settings)

    def forward(self, batch, gamma):
        self.learner.fit(batch.select().set("x", 9 * batch["observation"][..., 1]))
        return batch


def slope(learner):
    return learner.objectives["line"].layer.weight.item()


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize(("limit", "expected"), [(None, 0.4), (0.5, 0.05)])
def test_a_step_is_on_the_mean_over_valid_steps_and_is_clipped(accumulation, limit, expected):
    settings = {"optimizer": torch.optim.SGD, "learning_rate": 0.1, "max_grad_norm": limit}
    learner = Learner({"line": Line()}, accumulation=accumulation, **settings)
    steps = TensorDict({"x": [1.0, 3, 99], "valid": [True, True, False]}, [3])
    metrics = learner.fit(steps)
    assert (metrics["line/loss"], metrics["gradient_norm"]) == pytest.approx((1, 4))
    assert slope(learner) == pytest.approx(expected)


@pytest.mark.parametrize(("precision", "bits"), [("32-true", 32), ("bf16-mixed", 16)])
def test_it_has_the_runs_precision_and_schedules_and_is_logged(precision, bits):
    name = "fitting/learner/learning_rate"
    model = small_ppo(transforms=[Fitting(learning_rate=0.5)], schedules={name: Linear()})
    rows = fit(model, small_data(), precision=precision)
    assert [row[name] for row in rows] == [0.5, 0.25]
    assert rows[0]["fitting/learner/line/bits"] == bits


def test_compiled_it_equals_eager_and_resumes_exactly(traced_only):
    def train(compile, path=None):
        model = small_ppo(transforms=[Fitting(compile=compile, learning_rate=0.01)], compile=False)
        save = LambdaCallback(on_train_epoch_end=lambda t, m: t.save_checkpoint(f"{m.env_steps}"))
        fit(model, small_data(), [save], path)
        return model.transforms[0].learner

    eager, compiled = train(False), train(True)
    assert compiled.description == "compiled step"
    assert slope(compiled) == pytest.approx(slope(eager), rel=1e-4) and slope(eager) != 0
    assert slope(train(True, "32")) == slope(compiled)


@pytest.mark.parametrize("trains", ["actor", "critic"])
def test_it_moves_only_what_it_trains(trains):
    class Both(Objective):
        def forward(self, batch):
            return {"loss": batch["log_prob"] + batch.get("value", 0)}

    class Phased(PPO):
        def conclude(self, batch, update_metrics, adapt):
            before = {each: each.clone() for each in self.agent.parameters()}
            self.own.fit(batch)
            self.moved = {each for each in before if not each.equal(before[each])}
            super().conclude(batch, update_metrics, adapt)

    model = Phased(update_epochs=1)
    model.own = Learner({"both": Both()}, trains=trains)
    fit(model, small_data(rollouts=1))
    assert model.moved == set(getattr(model.agent, f"{trains}_parameters")())


def test_an_accumulated_update_compiles_and_equals_the_whole(traced_only):
    def train(**settings):
        adam = partial(torch.optim.Adam, eps=1e-3)
        model = small_ppo(agent=ActorCritic(hidden_sizes=[4]), optimizer=adam, **settings)
        fit(model, small_data(backend="vector"))  # whose padding makes the parts uneven
        return model

    compiled = train(compile=True, accumulation=2)
    assert compiled.update.description == "compiled gradient"
    assert_close(compiled.state_dict(), train(compile=False).state_dict(), rtol=1e-3, atol=1e-5)


def by_name(groups):
    named = {n: p for group in groups for n, p in zip(group["names"], group["params"], strict=True)}
    biases = [each for name, each in named.items() if name.endswith(".bias")]
    rest = [each for name, each in named.items() if not name.endswith(".bias")]
    return [torch.optim.SGD(biases, lr=0.0), torch.optim.Adam(rest)]


def test_several_optimisers_each_move_their_own_and_resume():
    def train(rollouts, path=None):
        model = small_ppo(optimizer=by_name, agent=ActorCritic(value_head=None))
        fit(model, small_data(rollouts=rollouts), ckpt_path=path)
        model.trainer.save_checkpoint(f"{rollouts}.ckpt")
        return dict(model.named_parameters())

    first, whole = train(1), train(2)
    assert all(name.endswith("bias") == first[name].equal(whole[name]) for name in whole)
    assert_close(train(2, "1.ckpt"), whole, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (partial(lr_scheduler.StepLR, step_size=2, gamma=0.5), [1, 1, 0.5, 0.5]),
        (lambda each: lr_scheduler.LambdaLR(each, lambda n: 1 / (n + 1)), [1, 1 / 2, 1 / 3, 1 / 4]),
        (TorchSchedule("ReduceLROnPlateau", {"patience": 0}, "env_steps"), [1, 1, 0.1, 0.01]),
    ],
)
def test_torchs_schedulers_are_schedules_that_resume(schedule, factors):
    def rates(path=None, **settings):
        model = small_ppo(schedules={"learning_rate": copy.deepcopy(schedule)}, learning_rate=0.01)
        rows = fit(model, small_data(rollouts=4), ckpt_path=path, **settings)
        model.trainer.save_checkpoint("saved.ckpt")
        return [100 * row["update/learning_rate"] for row in rows]

    assert rates(max_epochs=3) + rates("saved.ckpt") == pytest.approx(factors)


def noting(base, calls):
    class Noting(base):
        def build(self, spaces):
            calls.append("build")

        def before_training(self, env_steps):
            calls.append("before_training")

        def before_update(self, batch):
            calls.append(f"before_update {float(batch['reward'].mean()):g}")

        def metrics(self):
            return {"calls": len(calls)}

        def adapt(self, metrics):
            calls.append("adapt")

    return Noting


class Pays(Transform):
    def forward(self, batch, gamma):
        return batch.set(("own", "reward"), 2 * batch["reward"])


@pytest.mark.parametrize(
    ("name", "base", "settings", "reward"),
    [
        ("estimator", GAE, lambda part: {"estimator": part}, 1),
        ("value_loss", ValueLoss, lambda part: {"value_loss": part}, 1),
        ("noting", Pays, lambda part: {"transforms": [part]}, 1),
        (
            "own/estimator",
            GAE,
            lambda part: {"transforms": [Pays()], "streams": {"own": Stream(estimator=part)}},
            2,
        ),
    ],
)
def test_every_kind_of_component_has_the_one_lifecycle(name, base, settings, reward):
    calls = []
    rows = fit(small_ppo(**settings(noting(base, calls)())), small_data())
    assert calls == ["build", "before_training", *[f"before_update {reward}", "adapt"] * 2]
    assert [row[f"{name}/calls"] for row in rows] == [3, 5]


def test_a_value_under_a_hooks_name_is_refused():
    with pytest.raises(PPOError, match=r"self\.loss, which is a hook"):
        Pays().loss = nn.MSELoss()
    Line().loss = nn.MSELoss()  # an objective has no such hook


def test_trpo_puts_extra_objectives_in_its_surrogate():
    class Leftward(Objective):
        def forward(self, batch):
            return {"loss": -100 * batch["distribution"][..., 0]}

    model = TRPO(extra_objectives={"left": Leftward()}, update_epochs=1, max_kl=0.1)
    rows = fit(model, small_data(rollouts=3))
    assert rows[0]["left/loss"] > rows[1]["left/loss"] > rows[2]["left/loss"]
    assert max(row["policy/kl"] for row in rows) <= 0.1


def test_a_max_kl_that_a_hook_sets_ends_the_update_that_it_is_in():
    limiting = LambdaCallback(on_before_optimizer_step=lambda _, m, __: setattr(m, "max_kl", 1e-12))
    (row,) = fit(small_ppo(update_epochs=5, minibatch_size=8), small_data(rollouts=1), [limiting])
    assert row["update/epochs"] == 1


def test_ppo_calls_a_run_epoch_that_is_overridden():
    def wrap(_, model, *__):
        def counting(samples, minibatches):
            sizes.append(sum(map(len, minibatches)))
            Learner.run_epoch(model.update, samples, minibatches)

        model.update.run_epoch = counting

    sizes, wrapping = [], LambdaCallback(on_train_batch_start=wrap)
    (row,) = fit(small_ppo(update_epochs=3), small_data(rollouts=1), [wrapping])
    assert sizes == [row["env_steps"]] * 3 and row["update/epochs"] == 3


def test_a_traced_steps_matrices_begin_on_cache_lines():
    model = small_ppo(agent=ActorCritic(hidden_sizes=[16, 16]), compile="traced")
    fit(model, small_data(rollouts=1))
    matrices = [each for each in model.agent.parameters() if each.ndim == 2]
    assert len({each.untyped_storage().data_ptr() for each in matrices}) == 1
    assert [each.data_ptr() % 64 for each in matrices] == [0] * 6
