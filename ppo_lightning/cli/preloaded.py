"""Importing this imports what a run would otherwise load as it goes."""

import wandb  # noqa: F401

import ppo_lightning.cli.fit
from ppo_lightning.runtime import private

for name in ppo_lightning.__all__:
    getattr(ppo_lightning, name)
private.import_compiler()
