"""A resume says "exactly" only if it is: for what users' parts hold, and for changed arguments."""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import os
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.testing import assert_close
from user_parts import Cooling

from ppo_lightning import (
    GAE,
    PPO,
    ActorCritic,
    ClipLoss,
    GymRollouts,
    Linear,
    ScaleRewards,
    Schedule,
    Transform,
    load_policy,
)
from ppo_lightning.errors import SettingError
from ppo_lightning.storage.state.attributes import Attributes


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [line for line in caplog.messages if line.startswith("Resuming")][-1]


def train(model, rollouts, path=None, data=None, **settings):
    """It saves to N.ckpt after the Nth rollout."""
    save = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: trainer.save_checkpoint(
            f"{'again' if path else ''}{trainer.current_epoch + 1}.ckpt"
        )
    )
    fit(model, data or small_data(rollouts=rollouts), [save], path, **settings)
    return torch.load(f"{'again' if path else ''}{rollouts}.ckpt", weights_only=True)["state_dict"]


@dataclasses.dataclass
class Tally:
    total: float = 0.0


class Hoarder(Transform):
    """Each thing that it holds goes into the reward."""

    def __init__(self, step=0.5):
        super().__init__()
        self.step, self.count, self.tally, self.lock = step, 0, Tally(), threading.Lock()
        self.visits, self.recent = collections.defaultdict(int), collections.deque(maxlen=2)
        self.numpy, self.python = np.random.default_rng(), random.Random()
        self.projection = torch.from_numpy(np.random.default_rng().normal(size=4)).float()
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, batch, gamma):
        self.count += self.step
        self.tally.total += float(batch["observation"].sum())
        self.visits[int(batch["action"].sum()), "left"] += 1
        self.recent.append(batch.select("observation").clone())
        self.mean = getattr(self, "mean", np.zeros(4)) + batch["observation"].numpy().mean((0, 1))
        self.seen = torch.cat([self.seen, batch["observation"][0, 0]])
        self.scratch += 1
        numbers = [self.count, self.tally.total, len(self.visits), self.mean.sum(), self.scratch]
        numbers += [self.numpy.random(), self.python.random(), self.seen.sum()]
        bonus = self.recent[0]["observation"] @ self.projection * float(sum(numbers))
        return batch.set("reward", batch["reward"] + bonus)


class Discriminator(Transform):
    """With an optimiser of its own, made as training begins or at its first use."""

    def __init__(self, late=False):
        super().__init__()
        self.late, self.optimizer = late, None

    def build(self, spaces):
        self.hidden = [nn.Linear(4, 1)]
        self.temperature = torch.ones(1, requires_grad=True)

    def before_training(self, env_steps):
        if not self.late:
            self.make_optimizer()

    def make_optimizer(self):
        self.optimizer = torch.optim.Adam([self.temperature, *self.hidden[0].parameters()], 0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)

    def forward(self, batch, gamma):
        if self.optimizer is None:
            self.make_optimizer()
        with torch.enable_grad():
            score = self.temperature * self.hidden[0](batch["observation"])[..., 0]
            self.optimizer.zero_grad()
            (score - 1).square().mean().backward()
        self.optimizer.step()
        self.scheduler.step()
        return batch.set("reward", batch["reward"] + score.detach())


class Phasic(PPO):
    """A second optimiser on old rollouts, and a copy of the agent that lags."""

    def on_train_start(self):
        super().on_train_start()
        self.old, self.lagging = [], copy.deepcopy(self.agent).requires_grad_(False)
        self.second = torch.optim.Adam(self.agent.critic_parameters(), 0.01)

    def move_normalizers(self, batch):
        self.old.append(batch.clone())
        for old in self.old:
            target = self.lagging(old.reshape(-1))["value"] + torch.rand(())
            self.second.zero_grad()
            (self.agent(old.reshape(-1))["value"] - target).square().mean().backward()
            self.second.step()
        for lagging, weight in zip(self.lagging.parameters(), self.agent.parameters(), strict=True):
            lagging.lerp_(weight.detach(), 0.5)
        super().move_normalizers(batch)


class Halving(Schedule):
    factor = 1.0

    def value(self, start, progress):
        self.factor /= 2
        return start * self.factor


MODELS = {
    "attributes": lambda: small_ppo(transforms=[Hoarder()]),
    "optimizer": lambda: small_ppo(transforms=[Discriminator()]),
    "late optimizer": lambda: small_ppo(transforms=[Discriminator(late=True)]),
    "subclass": lambda: Phasic(update_epochs=1),
    "schedule": lambda: small_ppo(schedules={"learning_rate": Halving()}),
    "agent": lambda: small_ppo(agent=Cooling()),
}


@pytest.mark.parametrize("name", MODELS)
def test_what_a_users_part_holds_resumes_exactly_with_no_code_for_it(name, said):
    whole = train(MODELS[name](), 4)
    seed_everything(1, verbose=False)
    assert_close(train(MODELS[name](), 4, "2.ckpt"), whole, rtol=0, atol=0)
    assert said() == "Resuming at 64 steps, exactly."
    assert_close(train(MODELS[name](), 4, "again3.ckpt"), whole, rtol=0, atol=0)


def test_each_process_gets_back_its_own_attributes():
    def both(path=None):
        data = small_data(rollouts=6)
        return train(MODELS["attributes"](), 3, path, data, devices=2, strategy="ddp_fork")

    assert_close(both(), both("1.ckpt"), rtol=0, atol=0)


def test_a_loaded_agent_has_its_attributes():
    train(MODELS["agent"](), 2)
    for agent in (load_policy("2.ckpt").agent, PPO.load_from_checkpoint("2.ckpt").agent):
        assert (agent.heat, agent.shift.tolist()) == (2, [2] * 4)


class Streaming(Transform):
    def __init__(self):
        super().__init__()
        self.bonuses, self.count = (number / 10 for number in itertools.count()), 0

    def forward(self, batch, gamma):
        self.count += 1
        return batch.set("reward", batch["reward"] + next(self.bonuses))


def test_what_cannot_be_saved_is_named_and_the_rest_comes_back(said):
    train(small_ppo(transforms=[Streaming()]), 2)
    model = small_ppo(transforms=[Streaming()])
    train(model, 3, "2.ckpt")
    assert said().endswith("not exactly: Streaming.bonuses cannot be saved.")
    assert model.transforms[0].count == 3


def test_a_hook_that_was_added_in_mid_run_is_named(said):
    model = small_ppo()
    model.build(small_data())
    model.agent.actor_output.register_forward_hook(lambda layer, given, output: 2 * output)
    train(model, 1)
    train(small_ppo(), 2, "1.ckpt")
    assert said().endswith("not exactly: a hook on agent.actor_output cannot be saved.")


class Fading(Transform):
    def __init__(self, start=1.0, rate=0.5):
        super().__init__()
        self.bonus, self.rate = start, rate

    def forward(self, batch, gamma):
        self.bonus *= self.rate
        return batch


def test_a_changed_argument_takes_effect_and_is_reported(said):
    train(small_ppo(transforms=[Fading()]), 2)
    model = small_ppo(transforms=[Fading(rate=0.1)], estimator=GAE(0.5), policy_loss=ClipLoss(0.5))
    train(model, 3, "2.ckpt")
    assert model.transforms[0].bonus == pytest.approx(0.025)
    assert (model.estimator.gamma, model.policy_loss.epsilon) == (0.5, 0.5)
    assert said().endswith(
        "not exactly: there is a change in model.estimator.gamma, model.policy_loss.epsilon, "
        "model.transforms.0.rate."
    )


def test_a_longer_run_is_exact_unless_a_schedule_stretches(said):
    for schedules, how in (({}, "steps, exactly."), ({"learning_rate": Linear()}, "total_steps.")):
        train(small_ppo(schedules=schedules), 1)
        train(small_ppo(schedules=schedules), 2, "1.ckpt")
        assert said().endswith(how) and "restart" not in said()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"transforms": [Fading(start=2.0)]}, "start cannot change.*self.bonus"),
        ({"transforms": [Fading(), ScaleRewards()]}, "components are not those of the checkpoint"),
        ({"agent": ActorCritic(initial_log_std=-1)}, "model.agent.initial_log_std"),
        ({"optimizer": lambda groups: torch.optim.Adam(groups, eps=0.1)}, "optimizer's eps"),
        ({"optimizer": torch.optim.SGD}, "optimizer's class"),
    ],
)
def test_an_argument_that_saved_state_would_overrule_is_refused(settings, named):
    train(small_ppo(transforms=[Fading()]), 1)
    with pytest.raises(SettingError, match=f"{named}.*warm_start"):
        train(small_ppo(**{"transforms": [Fading()]} | settings), 2, "1.ckpt")


@pytest.mark.parametrize(
    "make",
    [
        lambda g: {"env": "Pendulum-v1", "env_kwargs": {"g": g}},
        lambda g: {"env": "Pendulum-v1", "env_kwargs": {"g": np.array(g)}},
        lambda g: {"env": lambda: gym.make("Pendulum-v1", g=g)},
        lambda g: {"env": functools.partial(gym.make, "Pendulum-v1", g=g)},
    ],
)
def test_other_arguments_for_the_environment_take_effect(make, said):
    train(small_ppo(), 1, data=small_data(rollouts=1, **make(9.0)))
    for g, how in ((9.0, "steps, exactly"), (3.0, "episodes restart, since there is a change in")):
        data, seen = small_data(rollouts=2, **make(g)), []
        look = LambdaCallback(
            on_train_epoch_end=lambda *_, d=data, s=seen: s.extend(d.get_attr("g"))
        )
        fit(small_ppo(), data, [look], "1.ckpt")
        assert seen == [g, g] and how in said()


def test_a_data_modules_attributes_resume_too(said):
    class Counting(GymRollouts):
        count = 0

        def rollout_metrics(self):
            self.count += 1
            return {"count": self.count}

    def data(rollouts):
        return Counting(num_envs=2, rollout_steps=16, total_steps=32 * rollouts)

    train(small_ppo(), 2, data=data(2))
    assert fit(small_ppo(), data(3), ckpt_path="2.ckpt")[0]["count"] == 3
    assert said().endswith("steps, exactly.")


class Holder:
    def __init__(self, value):
        self.value = value


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.integers() | st.text(max_size=2) | st.tuples(st.integers(), st.booleans())
VALUES = st.recursive(
    SCALARS | st.builds(np.float32, st.integers(-9, 9)) | st.frozensets(KEYS, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.builds(Tally, inner)
        | st.builds(collections.deque, st.lists(inner, max_size=3), st.just(2))
    ),
    max_leaves=8,
)


@given(VALUES, VALUES)
def test_any_value_comes_back_over_any_start(start, end):
    first, second = Holder(copy.deepcopy(start)), Holder(copy.deepcopy(start))
    saving = Attributes({"part": first})
    first.value = first.twin = end
    torch.save(saving.capture(), "state.pt")
    saved = torch.load("state.pt", weights_only=True)
    assert Attributes({"part": second}).restore(saved, torch.device("cpu")) == []
    assert second.value == end == second.twin and type(second.value) is type(end)
    if isinstance(end, list | dict):
        assert second.value is second.twin


def test_a_checkpoint_makes_no_object_that_acts_as_it_goes_and_holds_no_secret():
    class Cleans:
        def __del__(self):
            pass

    holder = Holder(None)
    saving = Attributes({"part": holder})
    holder.value, holder.api_key = Tally(), "hunter2"
    saved = saving.capture()
    assert "hunter2" not in repr(saved)
    saved["part"]["attributes"]["value"]["data"] = f"{__name__}.{Cleans.__qualname__}"
    fresh = Holder(None)
    flaws = Attributes({"part": fresh}).restore(saved, torch.device("cpu"))
    assert fresh.value is None and "more than its attributes" in flaws[0]


def test_a_secret_that_a_part_keeps_under_any_name_is_left_out_and_found_again(monkeypatch):
    def connect(holder):
        token = os.environ["SIM_TOKEN"]
        holder.value = {"headers": [("Auth", f"Bearer {token}"), "json"], "url": f"x/{token}"}

    monkeypatch.setenv("SIM_TOKEN", "first-secret")
    holder, fresh = Holder(None), Holder(None)
    saving, restoring = Attributes({"part": holder}), Attributes({"part": fresh})
    connect(holder)
    holder.value["headers"].append("gzip")
    saved = saving.capture()
    assert "first-secret" not in repr(saved)
    monkeypatch.setenv("SIM_TOKEN", "second-secret")
    connect(fresh)
    assert restoring.restore(saved, torch.device("cpu")) == []
    assert fresh.value["headers"] == [("Auth", "Bearer second-secret"), "json", "gzip"]
