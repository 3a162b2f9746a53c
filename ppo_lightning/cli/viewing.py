"""The commands that show results, and need no torch."""

from pathlib import Path

from ppo_lightning.cli.plain_parser import PlainParser
from ppo_lightning.errors import SettingError
from ppo_lightning.reports.page import write_report
from ppo_lightning.reports.runs import read_runs
from ppo_lightning.storage import names


def report(args: list[str]) -> None:
    parser = PlainParser(prog="ppo-lightning report", description="Write a page about runs.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run's folder, or a study's.")
    parser.add_argument(
        "--output", help="By default report.html: in the folder, or here if there are several."
    )
    options = parser.parse_args(args)
    folders = [Path(run).expanduser() for run in options.runs]
    home = folders[0] if len(folders) == 1 else Path()
    output = Path(options.output).expanduser() if options.output else home / names.REPORT
    if output.suffix.lower() not in (".html", ".htm"):
        raise SettingError(f"--output must end in .html, and is '{output}'")
    runs = read_runs(folders)
    write_report(runs, output, home.resolve().name if len(folders) == 1 else f"{len(runs)} runs")
    print(f"Wrote {output}")


def dashboard(args: list[str]) -> None:
    from ppo_lightning.reports.dashboard import describe, make_workspace, save

    parser = PlainParser(prog="ppo-lightning dashboard", description="Make a W&B workspace.")
    parser.add_argument("--entity", help="By default WANDB_ENTITY, or your own.")
    parser.add_argument("--project", help="By default WANDB_PROJECT, or ppo_lightning.")
    parser.add_argument("--name", default="PPO", help="The saved view's name.")
    parser.add_argument("--dry_run", action="store_true", help="List the panels; send nothing.")
    options = parser.parse_args(args)
    workspace = make_workspace(options.entity, options.project, options.name)
    print(describe() if options.dry_run else f"Saved {save(workspace)}")
