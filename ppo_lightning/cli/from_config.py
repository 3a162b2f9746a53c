"""``fit``'s model and data module, for a script with a Trainer of its own."""

import os
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppo_lightning.algorithms.on_policy import OnPolicy
from ppo_lightning.cli.assembly import OPTIONS, FitCLI, data_module_in, settings_errors
from ppo_lightning.cli.parsing import TEXT_FLAGS
from ppo_lightning.cli.run_plan import START, plan_run
from ppo_lightning.errors import PPOError, SettingError, warn
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.runtime.recorded import arguments_of
from ppo_lightning.storage import secrets
from ppo_lightning.storage.recipes import class_path, import_ahead
from ppo_lightning.storage.trust import is_trusted, reading_runs
from ppo_lightning.storage.yaml_text import dump_yaml

Name = str | os.PathLike[str]
#: These change what a run shows, and none of its numbers or checkpoints.
COSMETIC = (
    *("report", "variant", "checkpoint_seconds"),
    *("trainer.logger", "trainer.enable_progress_bar", "trainer.enable_model_summary"),
)


def from_config(
    config: Name | Sequence[Name],
    overrides: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
) -> tuple[OnPolicy, Rollouts]:
    """The model and the data module that ``ppo-lightning fit --config`` would train.

    A seed in the config seeds the global generators now, so call ``fit`` next. ``init_from`` loads
    its weights. No Trainer or run folder is made, and a warning names the settings for those.

    Args:
        config: A shipped config's name or a file. Of several, later ones override earlier ones.
        overrides: Values by the names of their flags, as in ``{"data.env_id": "Ant-v5"}``.
        trust: Allow importing a module that lies in a run's own folder.
    """
    names = [config] if isinstance(config, str | os.PathLike) else config
    if isinstance(names, Mapping) or not isinstance(overrides, Mapping | None):
        raise SettingError(
            "from_config takes configs by name and then a dict of overrides, as in "
            'from_config("mujoco", {"data.env_id": "Ant-v5"})'
        )
    args = [f"--config={os.fspath(name)}" for name in names]
    args += [_flag(name, value) for name, value in (overrides or {}).items()]
    try:
        with reading_runs(*names, trust=trust):
            return _made(args)
    except PPOError as error:
        told = traceback.format_exc()
        if secrets.hide(str(error)) == str(error) and not any(
            secret in told for secret in secrets.known_values()
        ):
            raise
        raise type(error)(secrets.hide(str(error))) from None


def _made(args: list[str]) -> tuple[OnPolicy, Rollouts]:
    plan = plan_run(args)
    if plan.checkpoint or plan.may_exist:
        raise SettingError(
            "from_config continues no run; leave out ckpt_path and resume, and give the "
            "checkpoint to trainer.fit(model, data, ckpt_path=...)"
        )
    with reading_runs(*plan.sources):
        with settings_errors():
            cli = PartsCLI(plan)
        cli.model.trust = is_trusted()
        if cli.config.init_from:
            cli.build()
        import_ahead(arguments_of(cli.datamodule))
    if cli.left_out:
        warn(
            f"from_config makes no Trainer, so these settings have no effect: "
            f"{', '.join(cli.left_out)}. Give them to your Trainer, run_folder or "
            "torch.set_num_threads."
        )
    return cli.model, cli.datamodule


class PartsCLI(FitCLI):
    """Stops short of the Trainer, and of the loggers and callbacks that it would get."""

    def _set_seed(self) -> None:
        if self.config.seed_everything is not True:  # or the script's own seed would be lost
            super()._set_seed()

    def instantiate_classes(self) -> None:
        defaults = self.parser.get_defaults()
        names = [*(f"trainer.{name}" for name in vars(defaults.trainer)), *OPTIONS]
        changed = [name for name in names if self.config.get(name) != defaults.get(name)]
        self.left_out = [name for name in changed if name not in (*COSMETIC, *START, "ray")]
        self.config.trainer = defaults.trainer
        made = self.parser.instantiate_classes(self.config)
        self.model, self.datamodule = made.model, data_module_in(made)


def _flag(name: str, value: Any) -> str:
    if f"--{name}" in TEXT_FLAGS and isinstance(value, str | os.PathLike):
        return f"--{name}={os.fspath(value)}"
    return f"--{name}={dump_yaml(_plain(str(name), value), one_line=True)}"


def _plain(name: str, value: Any) -> Any:
    """As a config file would hold it."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and value.is_integer() and "kwargs" not in name:
        return int(value)  # 1e6 is a count in a file, and a setting that needs a float makes one
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return class_path(value)
    if isinstance(value, list | tuple):
        return [_plain(name, item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(f"{name}.{key}", item) for key, item in value.items()}
    raise SettingError(
        f"{name}: an override holds what a config can, and this is a {type(value).__name__}; give "
        'a class as {"class_path": ..., "init_args": ...}, or assign the object afterwards'
    )
