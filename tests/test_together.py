"""Features that each work alone, used together: learners, averaging, saved state and secrets."""

import functools
import logging
import random
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from torch import nn
from torch.testing import assert_close

from ppo_lightning import (
    PPO,
    ActorCritic,
    Constraint,
    GymRollouts,
    Learner,
    Linear,
    Objective,
    Transform,
    ValueLoss,
    run_folder,
    warm_start,
)
from ppo_lightning.batch import minibatches
from ppo_lightning.cli import main
from ppo_lightning.errors import SettingError
from ppo_lightning.storage.secrets import is_secret_address

LAST = "run/checkpoints/last.ckpt"
SMALL = {"update_epochs": 1, "minibatch_size": 16}


class Coin(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, url=None):
        self.url = url

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        return self.reset()[0], float(action), bool(action), False, {"cost": float(action)}


def coins(rollouts=3, **settings):
    return GymRollouts(Coin, num_envs=1, rollout_steps=16, total_steps=16 * rollouts, **settings)


def fit(model, data, folder=None, path=None, callbacks=(), **limits):
    settings = {"logger": False, "enable_progress_bar": False, "callbacks": list(callbacks)}
    if folder:
        settings = run_folder(folder, resume=bool(path), report=False, **settings)
    trainer = Trainer(enable_model_summary=False, **settings, **limits)
    trainer.fit(model, data, ckpt_path=path)
    return model


def files_with(text):
    files = filter(Path.is_file, Path("run").rglob("*"))
    return [path.name for path in files if text.encode() in path.read_bytes()]


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 2}])
def test_an_averaged_run_that_a_limit_has_stopped_resumes_exactly(limit):
    def train(*place, **limit):
        seed_everything(0)
        model = PPO(streams={"cost": Constraint(0.1)}, **SMALL)
        data, average = coins(signals=["cost"]), EMAWeightAveraging(decay=0.5)
        return fit(model, data, *place, callbacks=[average], **limit).state_dict()

    train("run", **limit)
    assert_close(train("run", LAST), train(), rtol=0, atol=0)


def test_weight_averaging_takes_the_default_critic_and_a_constraint():
    class Keeping(WeightAveraging):
        def on_train_batch_end(self, trainer, model, *args):
            biases.append(model.agent.actor_output.bias.detach().clone())
            super().on_train_batch_end(trainer, model, *args)

    biases, model = [], PPO(streams={"cost": Constraint(0.1)}, **SMALL)
    fit(model, coins(signals=["cost"]), callbacks=[Keeping()])
    assert_close(model.agent.actor_output.bias, torch.stack(biases).mean(0))


class Refitting(PPO):
    """It fits the critic again between two epochs."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.refit = Learner({"value": ValueLoss()}, trains="critic", learning_rate=0.003)

    def training_step(self, rollout, batch_idx):
        self.set_learning_rate()
        batch = self.estimate(self.prepare(rollout))
        samples = self.samples(batch)
        self.update.run_epoch(samples, minibatches(samples, 16, self.shuffling))
        self.refit.fit(batch)
        self.update.run_epoch(samples, minibatches(samples, 16, self.shuffling))
        self.conclude(batch, self.update.finish(), adapt=True)


def test_a_compiled_update_keeps_its_steps_after_a_compiled_learners(traced_only):
    def train(compile):
        seed_everything(0)
        return fit(Refitting(agent=ActorCritic(hidden_sizes=[4]), compile=compile), coins(1))

    compiled = train(True)
    assert compiled.update.description == compiled.refit.description == "compiled step"
    assert_close(compiled.state_dict(), train(False).state_dict(), rtol=0, atol=1e-5)


def test_a_schedule_moves_the_rate_of_a_subclasss_learner():
    model = fit(Refitting(schedules={"refit/learning_rate": Linear()}), coins())
    assert model.metrics["refit/learning_rate"] == pytest.approx(0.001)


class Guess(Objective):
    def __init__(self, weight):
        super().__init__()
        self.register_coefficient("weight", weight)
        self.layer = nn.BatchNorm1d(2)

    def forward(self, batch):
        error = self.layer(batch["observation"].reshape(-1, 2)) - 1
        return {"loss": self.weight * error.square().mean()}


class Guessing(Transform):
    def __init__(self, number):
        super().__init__()
        self.learner = Learner({"guess": Guess(number)}, learning_rate=number)

    def forward(self, batch, gamma):
        self.learner.fit(batch)
        return batch


def test_a_warm_start_takes_what_was_learned_and_leaves_a_learners_settings():
    def make(number):
        return PPO(transforms=[Guessing(number)], extra_objectives={"own": Guess(number)}, **SMALL)

    parent, child = fit(make(0.5), coins(1), "run"), make(0.25)
    warm_start(child, coins(), LAST)
    learner = child.transforms[0].learner
    assert learner.learning_rate == learner.objectives["guess"].weight == 0.25
    for place in ("transforms.0.learner.objectives.guess.layer", "extra_objectives.own.layer"):
        assert_close(*(each.get_submodule(place).state_dict() for each in (child, parent)))


def test_a_learner_in_a_plain_list_is_refused():
    model = PPO()
    model.phases = [Learner({"guess": Guess(1.0)})]
    with pytest.raises(SettingError, match=r"PPO.phases keeps a Learner in a list.*ModuleList"):
        fit(model, coins())


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.count = 0

    def forward(self):
        self.count += 1
        return self.count


class Hiding(Transform):
    """Its state lies in functions, in a layer that torch does not know of, and in its class."""

    history: ClassVar = []

    def __init__(self):
        super().__init__()
        self.history.clear()
        dice, generator = random.Random(0), torch.Generator().manual_seed(0)
        self.sources = [np.random.default_rng(0).normal, lambda: dice.random(), Counter()]
        self.sources += [functools.partial(torch.rand, (), generator=generator), np.random.normal]

    def forward(self, batch, gamma):
        self.history.append([float(source()) for source in self.sources])
        return batch


def test_state_in_functions_listed_layers_and_the_class_comes_back(caplog):
    def train(*place, **limit):
        seed_everything(0)
        fit(PPO(transforms=[Hiding()], **SMALL), coins(), *place, **limit)
        return list(Hiding.history)

    caplog.set_level(logging.INFO)
    train("run", max_epochs=2)
    assert train("run", LAST) == train()
    assert "Resuming at 32 steps, exactly." in caplog.messages


class Judge(Transform):
    def __init__(self, access_token: str = "", settings=None):
        super().__init__()
        self.access_token, self.settings, self.sent = access_token, settings, {}

    def forward(self, batch, gamma):
        text = self.settings.api_key if self.settings else self.access_token
        self.sent = {"text": text, "body": f"key={text}".encode(), f"/judge/{text}": 1}
        return batch


@pytest.mark.parametrize("inside_an_object", [False, True])
def test_a_components_copies_of_a_secret_are_not_saved(inside_an_object):
    secret = f"sk-{inside_an_object}-4f9a7c21e8"
    judge = Judge(settings=SimpleNamespace(api_key=secret)) if inside_an_object else Judge(secret)
    fit(PPO(transforms=[judge], **SMALL), coins(1), "run")
    assert Path(LAST).exists() and not files_with(secret)


def test_a_secret_among_an_addresss_parameters_is_not_saved():
    url = "https://sim.example/v1?level=2&api_key=5d1e7b90c3"
    fit(PPO(**SMALL), coins(1, env_kwargs={"url": url}), "run")
    assert Path(LAST).exists() and not files_with("5d1e7b90c3")
    assert not is_secret_address("https://sim.example/v1?max_tokens=2&obs_key=pixels")


def test_a_command_that_appends_a_part_with_a_secret_resumes_when_it_is_run_again():
    command = f"""
        fit --run_dir=run --resume=auto --report=false --trainer.logger=false
        --data.env_id=CartPole-v1 --data.num_envs=1 --data.rollout_steps=16
        --model.transforms+={__name__}.Judge --model.transforms.access_token=sk-80c1d5e2f7
    """.split()
    main([*command, "--data.total_steps=16"])
    main([*command, "--data.total_steps=32"])
    saved = torch.load(LAST)["ppo_lightning"]
    assert saved["env_steps"] == 32 and len(saved["algorithm"]["settings"]["transforms"]) == 1
    assert not files_with("sk-80c1d5e2f7")
