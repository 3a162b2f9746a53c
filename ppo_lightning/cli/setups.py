"""Checking settings as ``fit`` would, before ``study`` or ``tune`` spends a run on them."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ppo_lightning.cli.assembly import FitCLI, settings_errors
from ppo_lightning.cli.parsing import as_meant
from ppo_lightning.cli.run_plan import RunPlan, as_flags
from ppo_lightning.storage import secrets
from ppo_lightning.studies.file import Layers
from ppo_lightning.studies.setups import Setup
from ppo_lightning.studies.user_code import fingerprints


def check_setup(
    variant: str, layers: Layers, flags: list[str], folder: Path, earlier_defaults: bool = False
) -> tuple[Setup, FitCLI]:
    """It builds the networks, and writes nothing."""
    flags = as_meant(flags)
    # A page for each run would be five megabytes of the same plotting code.
    layers = [{"report": False}, *layers]
    with settings_errors():
        cli = FitCLI(RunPlan([*as_flags(layers), *flags], folder, None, None, True, alone=True))
    cli.build()
    sources = cli.model.source_digests(cli.datamodule)
    settings = cli.settings | {"variant": variant}
    given, code = _as_given(layers, flags), fingerprints(settings)
    setup = Setup(variant, given, settings, code, sources, earlier_defaults, cli.secret_variables)
    return setup, cli


def _as_given(layers: Layers, flags: list[str]) -> list[str]:
    configs = [
        json.dumps(layer, default=repr) for layer in secrets.without_secrets(layers) if layer
    ]
    hidden = secrets.known_values()
    shown = [secrets.HIDDEN if flag in hidden else secrets.hide(flag) for flag in flags]
    return [*(f"--config={config}" for config in configs), *shown]


@contextmanager
def quiet() -> Iterator[None]:
    """Each Trainer would announce its seed and devices."""
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
