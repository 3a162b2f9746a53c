"""A W&B workspace for this library's metrics."""

import os

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from ppo_lightning.errors import PPOError, SettingError, first_line

SECTIONS = {
    "Return": ["episode/return", "episode/length", "eval/return"],
    "Policy": [
        "policy/kl",
        "policy/entropy",
        "policy_loss/loss",
        "policy_loss/clip_fraction",
        "policy_loss/beta",
        "policy/first_ratio_error",
    ],
    "Value": ["value_loss/loss", "value/explained_variance", "update/gradient_norm"],
    "Speed": ["time/steps_per_second", "time/elapsed"],
}
#: Keys that every run puts in its W&B config.
GROUPS = ("env_id", "variant")


def make_workspace(entity: str | None, project: str | None, name: str) -> workspaces.Workspace:
    sections = [
        workspaces.Section(
            name=heading,
            panels=[panels.LinePlot(title=key, x="env_steps", y=[key]) for key in keys],
            is_open=True,
        )
        for heading, keys in SECTIONS.items()
    ]
    try:
        return workspaces.Workspace(
            entity=entity or os.environ.get("WANDB_ENTITY", ""),
            project=project or os.environ.get("WANDB_PROJECT", "ppo_lightning"),
            name=name,
            sections=sections,
            settings=workspaces.WorkspaceSettings(x_axis="env_steps"),
            runset_settings=workspaces.RunsetSettings(groupby=list(map(workspaces.Config, GROUPS))),
        )
    except ValueError as error:
        problem = " ".join(str(error).split())
        raise SettingError(
            f"W&B refuses this workspace ({problem}); change --name, --entity or --project"
        ) from error


def describe() -> str:
    return "\n".join(f"{heading}: {', '.join(keys)}" for heading, keys in SECTIONS.items())


def save(workspace: workspaces.Workspace) -> str:
    """Send it to W&B, and return its address."""
    offline = os.environ.get("WANDB_MODE", "online") in ("offline", "disabled", "dryrun")
    try:
        if offline or not wandb.login(prompt=False, verify=False):
            raise SettingError(
                "a dashboard is saved on W&B's server: run wandb login or set WANDB_API_KEY, and "
                "unset WANDB_MODE. --dry_run lists its panels"
            )
        workspace.entity = workspace.entity or wandb.Api().default_entity or ""
        return str(workspace.save().url)
    except SettingError:
        raise
    except Exception as error:
        raise PPOError(
            f"W&B did not save the workspace ({first_line(error)}); check the connection, and "
            "that your account may write to --entity and --project"
        ) from error
