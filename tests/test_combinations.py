"""Several features in one run: from YAML, changed in mid-run, and warm-started.

That every two of them train and resume together is tested in test_pairs.py.
"""

import logging
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import SMALL, checkpoint, cli, fit, small_data, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close
from toy_envs import CostlyRecall, write_recall_episodes

from ppo_lightning import (
    PPO,
    RND,
    ActorCritic,
    Cloning,
    Constraint,
    Distillation,
    NormalizedValue,
    PPOError,
    ScaleRewards,
    Stream,
    Transform,
    ValueHead,
    ValueLoss,
    load_policy,
    warm_start,
)

CONFIG = """
data:
  env_id: toy_envs:CostlyRecall-v0
  signals: [cost]
  num_envs: 2
  rollout_steps: 8
  total_steps: 48
model:
  agent:
    hidden_sizes: [8]
    sequence_length: 4
    memory: {class_path: Attention, init_args: {window: 3}}
    value_head: NormalizedValue
  streams:
    cost: {class_path: Constraint, init_args: {limit: 0.5, transforms: [ScaleRewards]}}
  transforms:
    - RND
    - {class_path: Cloning, init_args: {source: recall.npz, pretrain_steps: 2}}
    - {class_path: Distillation, init_args: {teacher: teacher.ckpt}}
  schedules: {cloning/weight: Linear}
  update_epochs: 2
"""


@cache
def sources():
    write_recall_episodes("recall.npz")
    teacher = small_ppo(agent=ActorCritic(memory="gru", hidden_sizes=[4]), update_epochs=1)
    fit(teacher, small_data(CostlyRecall, rollouts=1))
    teacher.trainer.save_checkpoint("teacher.ckpt")
    return {path: path.read_bytes() for path in map(Path, ("recall.npz", "teacher.ckpt"))}


@pytest.fixture(autouse=True)
def _sources():
    for path, contents in sources().items():
        path.write_bytes(contents)
    torch.manual_seed(0)  # whether or not this test has trained the teacher


def model_with(features, **settings):
    def pick(**choices):
        return [choice for name, choice in choices.items() if name in features]

    agent = ActorCritic(
        hidden_sizes=[8],
        sequence_length=4,
        value_head=next(iter(pick(head=NormalizedValue())), None),
    )
    transforms = pick(
        rnd=RND(features=8),
        cloning=Cloning("recall.npz", pretrain_steps=2),
    )
    streams = dict(pick(constraint=("cost", Constraint(0.5))))
    return small_ppo(agent=agent, transforms=transforms, streams=streams, **settings)


def run(model, rollouts, name, path=None, callbacks=(), **settings):
    """The weights that were saved last, and the metrics. Each rollout is saved as name-number."""

    def save(trainer, _):
        trainer.save_checkpoint(f"{name}-{trainer.current_epoch + 1}.ckpt")

    data = small_data(CostlyRecall, rollouts, rollout_steps=8, signals=["cost"])
    rows = fit(model, data, [*callbacks, LambdaCallback(on_train_epoch_end=save)], path, **settings)
    return torch.load(f"{name}-{rollouts}.ckpt", weights_only=True)["state_dict"], rows


def test_all_at_once_work_from_yaml_and_open_without_their_sources(caplog):
    Path("all.yaml").write_text(CONFIG)
    flags = ["--config=all.yaml", "--seed_everything=1", "--report=false", "--run_dir=run"]
    assert cli("fit", *flags, "--trainer.max_epochs=2", "--trainer.precision=bf16-mixed") == 0
    with caplog.at_level(logging.INFO):
        assert cli("fit", *flags, "--resume=auto", "--trainer.max_epochs=-1") == 0
    assert "Resuming at 32 steps, exactly." in caplog.messages
    assert cli("fit", "--init_from=run", "--run_dir=next", "--reset_critic", "--report=false") == 0

    Path("recall.npz").unlink()
    Path("teacher.ckpt").unlink()
    loaded = PPO.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert_close(dict(loaded.state_dict()), dict(checkpoint("run")["state_dict"]))
    assert loaded.streams["cost"].limit == 0.5
    assert isinstance(load_policy("run").value({"cue": 0, "secret": [0.0]}), float)


def test_a_command_that_appends_a_transform_can_be_run_again():
    flags = [*SMALL, "--data.total_steps=64", "--model.transforms+=RND", "--report=false"]
    assert cli("fit", *flags, "--run_dir=run", "--trainer.max_epochs=1") == 0
    assert cli("fit", *flags, "--run_dir=run", "--resume=auto", "--trainer.max_epochs=-1") == 0
    assert cli("fit", *flags, "--run_dir=next", "--init_from=run") == 0
    assert Path("next/config.yaml").read_text().count("RND") == 1


def add_parts(model):
    model.transforms += [RND(features=8), Cloning("recall.npz"), Distillation("teacher.ckpt")]
    model.streams["other"] = Stream()
    model.transforms.append(Other())


class Other(Transform):
    def forward(self, batch, gamma):
        return batch.set(("other", "reward"), -batch["reward"])


def change_settings(model):
    model.streams["cost"].estimator.gamma = model.transforms[0].gamma = 0.1
    model.streams["cost"].value_head.rate = model.agent.critic_output.rate = 0.9
    model.streams["cost"].multiplier, model.transforms[0].weight = 50, 0


@pytest.mark.parametrize(
    ("features", "change"), [([], add_parts), (["constraint", "rnd", "head"], change_settings)]
)
def test_changes_just_before_a_checkpoint_take_effect_and_survive_a_resume(features, change):
    def train(rollouts, name, path=None):
        model = model_with(features)
        hook = LambdaCallback(on_train_batch_end=lambda t, *_: t.current_epoch or change(model))
        return run(model, rollouts, name, path, [hook])

    whole, rows = train(3, "whole")
    train(1, "half")
    assert_close(train(3, "end", "half-1.ckpt")[0], whole, rtol=0, atol=0)
    if change is add_parts:
        assert whole["streams.other.value_head.layer.weight"].any() and "cloning/loss" in rows[1]
    else:
        assert (rows[1]["cost/multiplier"], rows[1]["novelty/weight"]) == (50, 0)


def test_a_warm_start_takes_what_was_learned_and_keeps_the_new_settings():
    trained, _ = run(model_with(["constraint", "cloning", "rnd"]), 1, "old")
    model = model_with(["cloning", "rnd"], learning_rate=0)
    model.agent = ActorCritic(hidden_sizes=[8], value_head=ValueHead())
    model.streams["cost"] = Constraint(1, value_loss=ValueLoss(weight=5))
    data = small_data(CostlyRecall, 1, rollout_steps=8, signals=["cost"])
    with pytest.raises(PPOError, match="reset a critic"):
        warm_start(model, data, "old-1.ckpt")
    warm_start(model, data, "old-1.ckpt", reset_critic=True)
    assert model.streams["cost"].value_loss.weight == 5
    assert not model.streams["cost"].value_head.started
    fit(model, data)
    for key in ("agent.actor_output.weight", "transforms.0.target.body.0.weight"):
        assert model.state_dict()[key].equal(trained[key])


def test_a_warm_start_finds_each_part_by_its_class_wherever_it_stands():
    class Twin(ScaleRewards):
        pass

    def with_transforms(*transforms):
        cost = Constraint(0.5, transforms=[type(each)() for each in transforms])
        agent = ActorCritic(value_head=None if len(transforms) == 1 else NormalizedValue())
        return small_ppo(agent=agent, transforms=transforms, streams={"cost": cost})

    old = with_transforms(ScaleRewards())
    trained, _ = run(old, 1, "old")
    model = with_transforms(Twin(), ScaleRewards())
    warm_start(model, small_data(CostlyRecall, signals=["cost"]), "old-1.ckpt")
    for prefix, (twin, scale) in (
        ("", model.transforms),
        ("streams.cost.", model.streams["cost"].transforms),
    ):
        assert (twin.returns.samples, scale.returns.samples) == (0, 16)
        assert scale.returns.variance == trained[f"{prefix}transforms.0.returns.variance"]
    features = torch.randn(3, 64)  # a linear critic carries over into the default head
    assert_close(model.agent.critic_output(features), old.agent.critic_output(features)[:, 0])
