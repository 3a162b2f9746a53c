"""From ``fit``'s settings to a model, a data module and a Trainer, by LightningCLI."""

import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from typing import Any, Literal

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import ppo_lightning
from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.algorithms.ppo import PPO
from ppo_lightning.callbacks import run_folder
from ppo_lightning.callbacks.folder import RunFiles
from ppo_lightning.cli import placing
from ppo_lightning.cli.parsing import Parser
from ppo_lightning.cli.run_plan import (
    PLACEMENT,
    START,
    RunPlan,
    drop_repeated_appends,
    report_edits,
    require_resumable,
    start_of,
)
from ppo_lightning.cli.values import as_plain
from ppo_lightning.errors import PPOError, SettingError, require_range
from ppo_lightning.games.rollouts import PettingZooRollouts
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.gym_rollouts import GymRollouts
from ppo_lightning.rollouts.remote.rollouts import RayRollouts
from ppo_lightning.runtime import private
from ppo_lightning.storage import secrets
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
    "init_digest": (str | None, None, "Of init_from's weights, which must then be the same."),
    "reset_critic": (bool, False, "With init_from: start the critic anew."),
    "reset_noise": (
        bool,
        False,
        "With init_from: put the exploration noise back to initial_log_std.",
    ),
    "ray": (
        Callable[[Rollouts], RayRollouts] | None,
        None,
        "Collect in Ray actors, with these settings of RayRollouts, as in --ray.num_workers=8.",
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


@cache
def blank_parser() -> Parser:
    """Made once, since a study needs it for each variant and each run."""
    for name in ppo_lightning.__all__:  # a class goes by its bare name once it is imported
        getattr(ppo_lightning, name)
    parser = Parser(
        prog="ppo-lightning fit",
        description="Train a policy. --trust lets it run code from a run's own folder.",
        dump_header=[],
    )
    parser.add_argument("-c", "--config", action="config", help="A YAML file, or a shipped name.")
    parser.add_argument(
        "--seed_everything", type=bool | int, default=True, help="A whole number; true draws one."
    )
    parser.add_lightning_class_args(Trainer, "trainer")
    parser.set_defaults({"trainer.devices": 1, "trainer.enable_model_summary": False})
    for key, base, default in (("model", OnPolicy, PPO), ("data", Rollouts, GymRollouts)):
        parser.add_subclass_arguments(base, key, default={"class_path": class_path(default)})
    for name, (kind, value, text) in OPTIONS.items():
        switch: dict[str, Any] = {"nargs": "?", "const": True} if kind is bool else {}
        parser.add_argument(f"--{name}", type=kind, default=value, help=text, **switch)
    parser.parse_args([])  # it keeps the defaults, and jsonargparse keeps each part's parser
    return parser


class FitCLI(LightningCLI):
    model: OnPolicy
    datamodule: Rollouts

    def __init__(self, plan: RunPlan) -> None:
        self.plan = plan
        super().__init__(
            OnPolicy,
            Rollouts,
            subclass_mode_model=True,
            subclass_mode_data=True,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=False,
        )

    def setup_parser(self, *args: Any, **kwargs: Any) -> None:
        self.parser = copy(blank_parser())  # parsing leaves notes on it, such as --print_config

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
                os.environ.get("PL_GLOBAL_SEED", random.SystemRandom().randrange(2**31))
            )
        if self.config.seed_everything is not False:
            require_range("seed_everything", self.config.seed_everything, 0, 2**32 - 1)
        super()._set_seed()

    def before_instantiate_classes(self) -> None:
        """Whatever is wrong with the settings as a whole is refused before a part is made."""
        # Without these, the text is usually that of config.yaml, and so is read only once.
        kept = self.config.clone()
        for key in (*PLACEMENT, *START):
            kept.pop(key)
        if kept.ray is None:
            kept.pop("ray")
        # Parsing has validated them.
        given = parse_yaml(self.parser.dump(kept, skip_none=False, skip_validation=True))
        #: What config.yaml holds, and the variables with which another process can start from it.
        self.settings = secrets.without_secrets(given) | start_of(
            self.config, self.plan.saved_config
        )
        self.secret_variables = secrets.variables(given)
        if self.plan.saved_config is not None:
            require_resumable(self.plan.saved_config, self.settings)
            report_edits(self.plan, self.settings)
        secrets.with_secrets(given)  # here a missing one has its whole name

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.datamodule = data_module_in(self.config_init)
        config, given = self.config, as_plain(dict(self.config_init["trainer"].items()))
        if given["gradient_clip_val"] or given["accumulate_grad_batches"] != 1:
            raise SettingError(
                "the Trainer neither clips nor accumulates gradients here; use "
                "--model.max_grad_norm and --model.accumulation"
            )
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
            config=dump_yaml(self.settings),
        )
        (self.files,) = (each for each in folder["callbacks"] if isinstance(each, RunFiles))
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
            return is_small(self.model)
        if not isinstance(data, GymRollouts) or data.backend in ("torchrl", "tensor"):
            return False
        self.build()
        if data.backend == "vector" and data.simulator_device != "cpu":
            return False
        return not any(entry.is_image for entry in data.spaces.observation) and is_small(self.model)

    def build(self) -> None:
        """Make the networks, which shows whether the settings fit the environment."""
        config = self.config
        if self.model.spaces is None and config.init_from and self.plan.checkpoint is None:
            resets = {"reset_critic": config.reset_critic, "reset_noise": config.reset_noise}
            warm_start(self.model, self.datamodule, config.init_from, **resets)
        self.model.build(self.datamodule)


def data_module_in(made: Any) -> Rollouts:
    data: Rollouts = made.ray(made.data) if made.ray else made.data
    return data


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


def is_small(model: OnPolicy) -> bool:
    return sum(parameter.numel() for parameter in model.parameters()) < SMALL_NETWORK
