"""``fit``: claim the run's folder, train, and print the result."""

import shlex
import signal
import sys
import warnings
from contextlib import ExitStack

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.callbacks import RunCheckpoints
from ppo_lightning.callbacks.learning import verdict_of
from ppo_lightning.callbacks.saving import requeue_signal
from ppo_lightning.callbacks.stock import require_shardable
from ppo_lightning.callbacks.wandb_logger import RunWandbLogger
from ppo_lightning.cli.assembly import FitCLI, is_small, settings_errors
from ppo_lightning.cli.run_plan import (
    plan_run,
)
from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.reports.summary import number
from ppo_lightning.runtime import slurm
from ppo_lightning.storage import names, secrets, trust
from ppo_lightning.storage.claim import Claim
from ppo_lightning.updates.fsdp2 import FSDP2Strategy


def fit(args: list[str]) -> None:
    with ExitStack() as stack:
        cli = _prepared(args, stack)
        if cli.trainer.is_global_zero:  # which only the Trainer can tell
            claim = stack.enter_context(Claim(cli.plan.run_dir))
            if cli.plan.is_outdated:  # another process wrote in the folder before we had its lock
                cli = _prepared(args, stack)
            cli.files.claim = claim
        plan, trainer = cli.plan, cli.trainer
        if isinstance(trainer.strategy, FSDP2Strategy):  # its networks wait for all processes
            require_shardable(trainer, cli.model, cli.datamodule)
            cli.datamodule.require_suitable(cli.model.agent)
        else:
            _build(cli)
        (saving,) = (c for c in trainer.checkpoint_callbacks if isinstance(c, RunCheckpoints))
        saving.exits = False  # the result is printed first
        if trainer.strategy.launcher is None:
            _train(cli)
        else:  # DDP's other processes start first, and get the command line with its secrets
            trainer.strategy.launcher.launch(_train, cli, trainer=trainer)
    if trainer.is_global_zero:
        _print_result(cli, signalled=saving.stopped_by is not None)
        if saving.stopped_by and saving.stopped_by == requeue_signal(trainer) and not plan.alone:
            slurm.requeue()
    trainer.strategy.barrier()  # Lightning kills rank 0 as soon as another exits with an error
    if saving.stopped_by and trainer.is_global_zero:
        sys.exit(128 + saving.stopped_by)


def _prepared(args: list[str], stack: ExitStack) -> FitCLI:
    plan = plan_run(args)
    stack.enter_context(trust.reading_runs(*plan.sources))
    with settings_errors():
        cli = FitCLI(plan)
    cli.model.trust = trust.is_trusted()
    return cli


def _build(cli: FitCLI) -> None:
    cli.build()
    _set_threads(cli.config.threads, cli.model)


def _train(cli: FitCLI) -> None:
    if isinstance(strategy := cli.trainer.strategy, FSDP2Strategy):
        strategy.connect(cli.model)
        strategy.setup_environment()
        _build(cli)
    try:
        with warnings.catch_warnings(), secrets.hidden_from_command_line():
            warnings.filterwarnings("ignore", "GPU available but not used")
            checkpoint = cli.plan.checkpoint
            cli.trainer.fit(cli.model, cli.datamodule, ckpt_path=checkpoint, weights_only=True)
    except SIGTERMException:  # it came before the first rollout, and would exit with 0
        sys.exit(128 + signal.SIGTERM)
    except MisconfigurationException as error:
        raise SettingError(str(error)) from error


def _set_threads(threads: int | None, model: OnPolicy) -> None:
    if threads is not None:
        require_range("threads", threads, 1, 1024)
        torch.set_num_threads(threads)
    elif is_small(model):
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
    if verdict := verdict_of(model):
        print(f"  verdict:  {verdict.finding}")
        for line in filter(None, [verdict.advice, verdict.command]):
            print(f"            {line}")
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
