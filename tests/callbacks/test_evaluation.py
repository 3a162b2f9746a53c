"""Evaluation as Lightning's validation and test loops."""

from pathlib import Path

import optuna
import pytest
import torch
from helpers import checkpoint, fit, rows, small_data, small_ppo
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from optuna_integration import PyTorchLightningPruningCallback
from toy_envs import Counter, GlobalDice, Toll

from ppo_lightning import PPO, PeriodicEvaluation, PPOWarning, run_folder

QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


class Validations(Callback):
    def __init__(self):
        self.at = []

    def on_validation_end(self, trainer, pl_module):
        self.at.append(pl_module.env_steps)


def test_validate_and_test_give_the_mean_return():
    data, trainer = small_data(Counter), Trainer(**QUIET)  # episodes pay 2 and 3 in turn
    assert trainer.validate(small_ppo(), data, verbose=False) == [{"eval/return": 2.5}]
    assert trainer.test(small_ppo(), data, verbose=False) == [{"test/return": 2.5}]
    trainer = Trainer(callbacks=[PeriodicEvaluation(None, episodes=1)], **QUIET)
    assert trainer.test(small_ppo(), data, verbose=False) == [{"test/return": 2}]


def test_validating_the_best_checkpoint_repeats_the_score_that_chose_it():
    folder = run_folder("run", eval_every=32, eval_episodes=3, logger=False, report=False)
    trainer, model, data = Trainer(accelerator="cpu", **folder), small_ppo(), small_data(rollouts=4)
    trainer.fit(model, data)
    best = max(float(row["eval/return"]) for row in rows("run"))
    assert trainer.validate(model, data, ckpt_path="best") == [{"eval/return": best}]
    loaded = PPO.load_from_checkpoint("run/checkpoints/best.ckpt")
    assert trainer.validate(loaded, data) == [{"eval/return": best}]
    assert checkpoint("run")["ppo_lightning"]["env_steps"] == 128


def test_fit_evaluates_only_on_request_and_that_changes_no_weight():
    plain, watched, seen = small_ppo(), Validations(), Validations()
    fit(plain, small_data(GlobalDice, rollouts=5), [watched])
    evaluated = small_ppo()
    fit(evaluated, small_data(GlobalDice, rollouts=5), [PeriodicEvaluation(64, 2), seen])
    assert (watched.at, seen.at) == ([], [64, 128, 160])
    torch.testing.assert_close(plain.state_dict(), evaluated.state_dict(), rtol=0, atol=0)


def test_lightnings_own_intervals_are_reported():
    with pytest.warns(PPOWarning, match="use eval_every"):
        fit(small_ppo(), small_data(), check_val_every_n_epoch=2)


def test_model_checkpoint_saves_at_evaluations_and_its_files_resume_exactly():
    saving = ModelCheckpoint("kept", "{env_steps:.0f}", "eval/return", mode="max", save_top_k=-1)
    whole, callbacks = small_ppo(), [PeriodicEvaluation(64, 2), saving]
    history = fit(whole, small_data(rollouts=6), callbacks, enable_checkpointing=True)
    kept = {path.stem for path in Path("kept").iterdir()}
    assert kept == {"env_steps=64", "env_steps=128", "env_steps=192"}
    assert saving.best_model_score == max(row.get("eval/return", 0) for row in history)
    resumed = small_ppo()
    fit(resumed, small_data(rollouts=6), ckpt_path="kept/env_steps=64.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("when", [{"every_n_train_steps": 8}, {"save_on_train_epoch_end": False}])
def test_a_checkpoint_from_within_an_epoch_resumes_exactly(when):
    callbacks = [
        PeriodicEvaluation(64, 1),
        ModelCheckpoint("kept", "{step}", save_top_k=-1, **when),
    ]
    whole = small_ppo()
    fit(whole, small_data(rollouts=4), callbacks, enable_checkpointing=True)
    resumed = small_ppo()
    history = fit(resumed, small_data(rollouts=4), ckpt_path="kept/step=8.ckpt")
    assert history[-1]["env_steps"] == 128
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_early_stopping_counts_evaluations_not_rollouts():
    stopping = EarlyStopping("eval/return", mode="max", patience=2)
    callbacks = [PeriodicEvaluation(96, episodes=2), stopping]
    assert len(fit(small_ppo(), small_data(Counter, rollouts=20), callbacks)) == 9


def test_a_misspelt_monitor_is_an_error():
    with pytest.raises(RuntimeError, match="eval/retrun"):
        fit(small_ppo(), small_data(), [PeriodicEvaluation(32, 1), EarlyStopping("eval/retrun")])


def test_optuna_prunes():
    models = []

    def objective(trial):
        pruning = PyTorchLightningPruningCallback(trial, monitor="eval/return")
        folder = run_folder(f"{trial.number}", eval_every=64, callbacks=[pruning], logger=False)
        models.append(small_ppo())
        data = small_data(Counter, rollouts=6, env_kwargs={"lengths": [9 - 6 * trial.number]})
        trainer = Trainer(accelerator="cpu", **folder)
        trainer.fit(models[-1], data)
        return trainer.callback_metrics["eval/return"].item()

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(1))
    study.optimize(objective, n_trials=2)
    assert [(trial.state.name, trial.value) for trial in study.trials] == [
        ("COMPLETE", 9),
        ("PRUNED", 3),
    ]
    assert [model.env_steps for model in models] == [192, 64]


def test_optuna_prunes_by_the_training_return_from_the_first_episode_on():
    def objective(trial):
        pruning = PyTorchLightningPruningCallback(trial, monitor="episode/return")
        data = small_data(Counter, rollouts=4, env_kwargs={"lengths": [30 - 10 * trial.number]})
        return fit(small_ppo(), data, [pruning])[-1]["episode/return"]

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.MedianPruner(1))
    study.optimize(objective, n_trials=2)
    assert [(trial.state.name, trial.intermediate_values) for trial in study.trials] == [
        ("COMPLETE", {1: 30, 2: 30, 3: 30}),
        ("PRUNED", {1: 20}),
    ]


def test_callbacks_that_wait_for_validation_act_after_each_rollout_if_there_is_none():
    stopping = EarlyStopping("episode/cost", patience=2, check_on_train_epoch_end=False)
    saving = ModelCheckpoint("kept", "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)
    data = small_data(Toll, rollouts=9, env_kwargs={"lengths": [20]}, signals=["cost"])
    assert len(fit(small_ppo(), data, [stopping, saving], enable_checkpointing=True)) == 4
    assert len(list(Path("kept").iterdir())) == 4


@pytest.mark.parametrize(
    ("key", "words"),
    [("eval/return", "plays no evaluation"), ("episode/retrun", "nearest are episode/return")],
)
def test_a_monitor_that_never_gets_its_metric_is_reported(key, words):
    with pytest.warns(PPOWarning, match=words):
        fit(small_ppo(), small_data(Counter), [EarlyStopping(key)])
