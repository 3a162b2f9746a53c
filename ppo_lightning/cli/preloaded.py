"""Importing this imports what a run would otherwise load as it goes."""

import wandb  # noqa: F401

import ppo_lightning.cli.fit  # noqa: F401
from ppo_lightning.cli.assembly import blank_parser

blank_parser()
