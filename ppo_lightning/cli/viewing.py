"""The commands that show results, and need no torch."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ppo_lightning.cli.plain_parser import PlainParser
from ppo_lightning.errors import SettingError, missing_extra
from ppo_lightning.reports.measure import RETURN
from ppo_lightning.reports.metric import Metric, usual_metric
from ppo_lightning.reports.page import write_report
from ppo_lightning.reports.runs import Run, read_runs
from ppo_lightning.storage import names

PAGES, FIGURES, TABLES = (".html", ".htm"), (".pdf", ".svg"), (".tex", ".csv")
#: In inches, of a paper with two columns.
COLUMN_WIDTH = 3.25


def report(args: list[str]) -> None:
    options = _report_parser().parse_args(args)
    folders = [Path(run).expanduser() for run in options.runs]
    home = folders[0] if len(folders) == 1 else Path()
    output = Path(options.output).expanduser() if options.output else home / names.REPORT
    _check_output(output, options)
    runs = read_runs(folders)
    metric = Metric(
        options.metric or usual_metric(runs).key,
        options.lower_is_better,
        within_limits=not options.metric,
    )
    if output.suffix.lower() in PAGES:
        if metric.key != RETURN:
            metric.require_in(runs)
        title = home.resolve().name if len(folders) == 1 else f"{len(runs)} runs"
        write_report(runs, output, title, metric)
    else:
        metric.require_in(runs)
        _write_for_paper(runs, output, metric, options)
    print(f"Wrote {output}")


def _report_parser() -> PlainParser:
    parser = PlainParser(
        prog="ppo-lightning report", description="Write a page, a figure or a table about runs."
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="A run's folder, or a study's.")
    parser.add_argument(
        "--output",
        help="A page (.html), a figure (.pdf, .svg) or a table (.tex, .csv). By default "
        "report.html: in the folder, or here if there are several.",
    )
    parser.add_argument(
        "--metric",
        metavar="KEY",
        help="What to score and plot, with no limits. By default what picked best.ckpt.",
    )
    parser.add_argument("--lower_is_better", action="store_true", help="As for a cost.")
    parser.add_argument("--figure", choices=["curves", "scores"], help="By default curves.")
    parser.add_argument("--width", type=float, help=f"A figure's, in inches: {COLUMN_WIDTH}.")
    return parser


def _check_output(output: Path, options: Namespace) -> None:
    kind = output.suffix.lower()
    if kind not in PAGES + FIGURES + TABLES:
        raise SettingError(f"--output must end in .html, .pdf, .svg, .tex or .csv: '{output}'")
    if kind not in FIGURES and (options.figure or options.width is not None):
        raise SettingError("--figure and --width need an --output that ends in .pdf or .svg")
    if options.width is not None and not 1.5 <= options.width <= 50:
        raise SettingError(f"--width is in inches, from 1.5 to 50, and is {options.width:g}")
    if kind in FIGURES and not find_spec("matplotlib"):
        raise missing_extra("plots", f"a {kind} figure")
    owner = {names.METRICS: names.CONFIG, names.RESULTS: names.STUDY}.get(output.name.lower())
    if owner and output.with_name(owner).exists():
        raise SettingError(f"{output} is the folder's own record; choose another --output")


def _write_for_paper(runs: Sequence[Run], output: Path, metric: Metric, options: Namespace) -> None:
    from ppo_lightning.reports import scores, tables

    if output.suffix.lower() in FIGURES:
        from ppo_lightning.reports import printed

        draw = printed.draw_scores if options.figure == "scores" else printed.draw_curves
        printed.write_figure(draw, runs, output, metric, options.width or COLUMN_WIDTH)
    elif output.suffix.lower() == ".tex":
        tables.write_latex(runs, output, metric)
    else:
        tables.write_csv(runs, output, metric)
    for caveat in scores.caveats(runs, metric):
        print(caveat, file=sys.stderr)
    if missing := len(runs) - len(metric.finals(runs)):
        print(
            f"{missing} of {len(runs)} runs did not finish or lack {metric.key}, so do not count.",
            file=sys.stderr,
        )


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
