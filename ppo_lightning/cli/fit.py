"""``fit``: LightningCLI's parser and Trainer, with a run folder around them."""

import os
import re
import secrets
import shlex
import shutil
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import SIGTERMException

import ppo_lightning
from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.algorithms.ppo import PPO
from ppo_lightning.callbacks import RunCheckpoints, run_folder
from ppo_lightning.callbacks.saving import requeue_signal
from ppo_lightning.callbacks.wandb_logger import RunWandbLogger
from ppo_lightning.cli import placing
from ppo_lightning.cli.parsing import Parser
from ppo_lightning.cli.run_plan import (
    PLACEMENT,
    RunPlan,
    drop_repeated_appends,
    plan_run,
    report_edits,
    require_resumable,
)
from ppo_lightning.cli.values import as_plain
from ppo_lightning.errors import DivergedError, PPOError, SettingError, require_range
from ppo_lightning.games.rollouts import PettingZooRollouts
from ppo_lightning.reports.summary import number
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.gym_rollouts import GymRollouts
from ppo_lightning.runtime import private, slurm
from ppo_lightning.storage import names
from ppo_lightning.storage.files import require_writable
from ppo_lightning.storage.recipes import class_path
from ppo_lightning.storage.yaml_text import dump_yaml, parse_yaml
from ppo_lightning.workflows.warm_start import warm_start

OPTIONS: dict[str, tuple[Any, Any, str]] = {
    "run_dir": (str | None, None, "The run's folder. By default a new one under runs/."),
    "resume": (Literal["auto"] | None, None, "Continue the run in run_dir if there is one."),
    "ckpt_path": (str | None, None, "Continue the run that wrote this checkpoint."),
    "init_from": (
        str | None,
        None,
        "Start a new run from this run's settings, weights and normalisers.",
    ),
    "reset_critic": (bool, False, "With init_from: start the critic anew."),
    "reset_noise": (
        bool,
        False,
        "With init_from: put the exploration noise back to initial_log_std.",
    ),
    "checkpoint_seconds": (float, 60.0, "Seconds between saves of last.ckpt."),
    "eval_every": (
        int | None,
        None,
        "Environment steps between evaluations, which then pick best.ckpt.",
    ),
    "eval_episodes": (int, 10, "Episodes in each evaluation."),
    "variant": (str | None, None, "A name that groups runs in reports and W&B."),
    "report": (bool, True, "Write report.html at the end."),
    "threads": (
        int | None,
        None,
        "Torch's CPU threads. By default 1 for small networks, else all.",
    ),
}
SMALL_NETWORK = 500_000


class FitCLI(LightningCLI):
    model: OnPolicy
    datamodule: Rollouts

    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        for name in ppo_lightning.__all__:  # a class goes by its bare name once it is imported
            getattr(ppo_lightning, name)
        super().__init__(
            OnPolicy,
            Rollouts,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            trainer_defaults={"devices": 1, "enable_model_summary": False},
            parser_class=Parser,
            parser_kwargs={
                "prog": "ppo-lightning fit",
                "description": "Train a policy.",
                "dump_header": [],
            },
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults(
            {f"trainer.{key}": value for key, value in self.trainer_defaults.items()}
        )
        for key, base, default in (("model", OnPolicy, PPO), ("data", Rollouts, GymRollouts)):
            parser.add_subclass_arguments(base, key, default={"class_path": class_path(default)})
        for name, (kind, value, text) in OPTIONS.items():
            switch: dict[str, Any] = {"nargs": "?", "const": True} if kind is bool else {}
            parser.add_argument(f"--{name}", type=kind, default=value, help=text, **switch)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self.plan.args)
        if self.plan.inherits and any(
            re.search(r"\w\+['\"]?([=:]|$)", arg) for arg in self.plan.args
        ):
            drop_repeated_appends(parser.parse_args(self.plan.args[:1]), self.config)

    def _set_seed(self) -> None:
        # Lightning's True means seed 0 and a warning. Here it draws one, which config.yaml keeps.
        if self.config.seed_everything is True:
            self.config.seed_everything = int(
                os.environ.get("PL_GLOBAL_SEED", secrets.randbelow(2**31))
            )
        if self.config.seed_everything is not False:
            require_range("seed_everything", self.config.seed_everything, 0, 2**32 - 1)
        super()._set_seed()

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        config, given = self.config, as_plain(dict(self.config_init["trainer"].items()))
        if given["gradient_clip_val"] or given["accumulate_grad_batches"] != 1:
            raise SettingError(
                "the Trainer neither clips nor accumulates gradients here; use "
                "--model.max_grad_norm and --model.accumulation"
            )
        if not config.init_from and (config.reset_critic or config.reset_noise):
            raise SettingError("--reset_critic and --reset_noise need --init_from")
        dumped = parse_yaml(self.parser.dump(config, skip_none=False))
        settings = {key: value for key, value in dumped.items() if key not in PLACEMENT}
        self.settings = settings
        if self.plan.saved_config is not None:
            require_resumable(self.plan.saved_config, settings)
            report_edits(self.plan, settings)
        callbacks = given["callbacks"] or []
        folder = run_folder(
            self.plan.run_dir,
            resume=self.plan.may_exist,
            callbacks=callbacks if isinstance(callbacks, list) else [callbacks],
            logger=True if given["logger"] is None else given["logger"],
            enable_progress_bar=given["enable_progress_bar"] is not False,
            checkpoint_seconds=config.checkpoint_seconds,
            eval_every=config.eval_every,
            eval_episodes=config.eval_episodes,
            report=config.report,
            config=dump_yaml(settings),
        )
        if given["default_root_dir"]:
            del folder["default_root_dir"]
        # last.ckpt is always written, by a callback that Lightning counts as checkpointing.
        given.update(folder, enable_checkpointing=True)
        trainer = placing.make_trainer(given, self.plan.alone, self._stays_on_cpu)
        if private.spawns(trainer):
            raise SettingError(
                "a strategy that spawns or forks leaves this command without the run's signals "
                "and result; use --trainer.strategy=ddp"
            )
        return trainer

    def _stays_on_cpu(self) -> bool:
        """A copy to an accelerator and back at every step costs more than a small network does."""
        data = self.datamodule
        if isinstance(data, PettingZooRollouts) and not data.is_batched:
            self.build()
            return _is_small(self.model)
        if not isinstance(data, GymRollouts) or data.backend in ("torchrl", "tensor"):
            return False
        self.build()
        if data.backend == "vector" and data.simulator_device != "cpu":
            return False
        return not any(entry.is_image for entry in data.spaces.observation) and _is_small(
            self.model
        )

    def build(self) -> None:
        """Make the networks, which shows whether the settings fit the environment."""
        config = self.config
        if self.model.spaces is None and config.init_from and self.plan.checkpoint is None:
            resets = {"reset_critic": config.reset_critic, "reset_noise": config.reset_noise}
            warm_start(self.model, self.datamodule, config.init_from, **resets)
        self.model.build(self.datamodule)


def fit(args: list[str]) -> None:
    plan = plan_run(args)
    with settings_errors():
        cli = FitCLI(plan)
    model, data, config, trainer = cli.model, cli.datamodule, cli.config, cli.trainer
    cli.build()
    _set_threads(config.threads, model)
    (saving,) = (c for c in trainer.checkpoint_callbacks if isinstance(c, RunCheckpoints))
    saving.exits = False  # the result is printed first
    with _run_directory(plan.run_dir, trainer), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GPU available but not used")
        trainer.fit(model, datamodule=data, ckpt_path=plan.checkpoint, weights_only=True)
    if trainer.is_global_zero:
        _print_result(cli, signalled=saving.stopped_by is not None)
        if saving.stopped_by and saving.stopped_by == requeue_signal(trainer) and not plan.alone:
            slurm.requeue()
    trainer.strategy.barrier()  # Lightning kills rank 0 as soon as another exits with an error
    if saving.stopped_by and trainer.is_global_zero:
        sys.exit(128 + saving.stopped_by)


@contextmanager
def settings_errors() -> Iterator[None]:
    """jsonargparse wraps what a constructor raises in several layers of its own."""
    try:
        yield
    except (ValueError, MisconfigurationException) as error:
        cause: BaseException = error
        while not isinstance(cause, PPOError) and (inner := cause.__cause__):
            cause = inner
        raise SettingError(str(cause)) from error


@contextmanager
def _run_directory(folder: Path, trainer: Trainer) -> Iterator[None]:
    """Make the folder, and leave nothing behind if the run fails before its first checkpoint."""
    if not trainer.is_global_zero:
        yield
        return
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        before = set(folder.iterdir())
    except OSError as error:
        raise SettingError(f"cannot make the run folder {folder}: {error.strerror}") from error
    require_writable(folder, folder / names.CHECKPOINTS)
    try:
        yield
    except SIGTERMException:  # it came before the first rollout, and would exit with 0
        sys.exit(128 + signal.SIGTERM)
    except Exception as error:
        # Diverging is a result, which a sweep or a study must be able to see.
        kept = isinstance(error, DivergedError) or "another process" in str(error)
        if not (kept or (folder / names.CHECKPOINTS).exists()):
            ours = (names.CONFIG, names.METRICS, names.LOCK, names.WANDB)
            for path in {folder / name for name in ours} - before:
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            if not existed and not any(folder.iterdir()):
                folder.rmdir()
        if isinstance(error, MisconfigurationException):
            raise SettingError(str(error)) from error
        raise


def _is_small(model: OnPolicy) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) < SMALL_NETWORK


def _set_threads(threads: int | None, model: OnPolicy) -> None:
    if threads is not None:
        require_range("threads", threads, 1, 1024)
        torch.set_num_threads(threads)
    elif _is_small(model):
        torch.set_num_threads(1)  # waking other threads costs more than these products take


def _print_result(cli: FitCLI, signalled: bool) -> None:
    model, data, trainer = cli.model, cli.datamodule, cli.trainer
    folder, limits = cli.plan.run_dir, cli.config.trainer
    value = model.episodes.means().get("episode/return")
    finished = model.env_steps >= data.total_steps
    result = "no episode finished"
    if value is not None:
        result = f"return {number(value)} over the last {len(model.episodes.latest)} episodes"
    verb = "Finished" if finished else "Stopped"
    print(f"{verb} at {model.env_steps:,} steps after {model.elapsed:,.0f} s: {result}.")
    files = [names.METRICS, f"{names.CHECKPOINTS}/"]
    if cli.config.report:
        files.insert(0, names.REPORT)
    print(f"  files:    {folder} ({', '.join(files)})")
    for logger in trainer.loggers:
        if isinstance(logger, RunWandbLogger) and logger.hint:
            print(f"  W&B:      {logger.hint}")
    if finished:
        print(f"  evaluate: ppo-lightning evaluate {shlex.quote(str(folder))}")
    else:
        last = shlex.quote(str(names.last_checkpoint(folder)))
        lifted = "".join(
            f" --trainer.{name}={off}"
            for name, off in (("max_epochs", -1), ("max_steps", -1), ("max_time", "null"))
            if limits[name] not in (None, -1) and not signalled
        )
        print(f"  continue: ppo-lightning fit --ckpt_path {last}{lifted}")
