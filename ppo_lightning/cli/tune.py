"""``tune``: check the starting config and the ranges, run trials, rerun the best, and report."""

import argparse
import os
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from ppo_lightning.callbacks.best import measure_of
from ppo_lightning.cli import machines
from ppo_lightning.cli.assembly import FitCLI
from ppo_lightning.cli.plain_parser import PlainParser
from ppo_lightning.cli.run_plan import plan_run
from ppo_lightning.cli.setups import check_setup, quiet
from ppo_lightning.errors import (
    PPOError,
    SettingError,
    missing_extra,
    require_positive,
    require_range,
)
from ppo_lightning.storage import names, secrets
from ppo_lightning.storage.config_files import read_config
from ppo_lightning.storage.settings import flatten
from ppo_lightning.storage.yaml_text import parse_yaml
from ppo_lightning.studies.file import Layers
from ppo_lightning.studies.running import exit_if_stopped, run_jobs
from ppo_lightning.studies.setups import Setup

try:
    import optuna  # noqa: F401
except ImportError as error:
    raise missing_extra("tune", "the tune command") from error

from ppo_lightning.tuning import results
from ppo_lightning.tuning.budget import MAX_TRIALS, Budget, Limits
from ppo_lightning.tuning.builtin import Task, builtin_space
from ppo_lightning.tuning.folder import claimed
from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.queue import setup_of
from ppo_lightning.tuning.ranges import as_typed
from ppo_lightning.tuning.record import Tuning, continued
from ppo_lightning.tuning.reruns import Reruns
from ppo_lightning.tuning.search import Search
from ppo_lightning.tuning.settings import as_overrides, by_name, full_name
from ppo_lightning.tuning.space import Request, read_request
from ppo_lightning.tuning.verdict import judge

DEFAULT_TRIALS = 30


def tune(args: list[str]) -> None:
    began, variables = time.monotonic(), dict(os.environ)  # checking seeds this process, there too
    options, flags = _parser().parse_known_args(args)
    limits = _limits(options)
    start = Start(flags, options.run_dir)
    asked = _as_asked(options, start)
    folder = asked.folder
    with machines.opened(options) as place, claimed(folder):
        tuning = continued(asked)
        budget = Budget(replace(limits, jobs=place.at_once), tuning, began)
        print(*_opening(tuning), sep="\n", flush=True)
        search = Search(tuning, budget, start.check, prunes=not options.no_pruning)
        queues = search, Reruns(tuning, budget, start.check)
        variables |= start.secret_variables
        stopped_by = run_jobs(queues, place, folder.resolve().name, variables)
        search.save()
        verdict = judge(tuning)
        results.write_results(tuning, verdict, setup_of(verdict.winner, tuning, start.check))

    print(*results.summary(tuning, verdict), sep="\n")
    print(f"  report:   {folder / names.REPORT}")
    print(f"  train:    ppo-lightning fit --config {shlex.quote(str(folder / names.BEST_CONFIG))}")
    if stopped_by:
        print(f"  continue: the same command, with --run_dir {shlex.quote(str(folder))}")
    exit_if_stopped(stopped_by)
    if failed := sum(rerun.status == "failed" for rerun in tuning.reruns):
        raise PPOError(
            f"{failed} reruns failed, and count in no mean; the same command retries them"
        )
    if budget.left <= 0:
        print("The time is up. The same command with more --minutes goes on.")


class Start:
    """The starting config, which checks each trial's values on top of itself."""

    def __init__(self, flags: list[str], run_dir: str | None) -> None:
        plan = plan_run(flags)
        if plan.checkpoint:
            raise SettingError("each trial is a new run; to start from weights, use --init_from")
        self.folder = Path(run_dir).expanduser() if run_dir else plan.run_dir
        configs = [arg for arg in plan.args if arg.startswith("--config=")]
        self.layers: Layers = [{"seed_everything": 0}]
        self.layers += [parse_yaml(arg.removeprefix("--config=")) for arg in configs]
        self.flags = [arg for arg in plan.args if arg not in configs]
        #: A list of components that is given anew refers to its secrets by these.
        self.secret_variables: dict[str, str] = {}
        self._build()

    def pin(self, values: Mapping[str, Any]) -> None:
        self.flags += as_overrides(values, self.setup.settings)
        self._build()

    def _build(self) -> None:
        with quiet():
            setup, cli = check_setup("start", self.layers, self.flags, self.folder)
        self.setup: Setup = setup
        self.checked: dict[tuple[str, ...], Setup] = {(): setup}
        self.values = by_name(setup.settings)
        self.task, self.total_steps = _task(cli), cli.datamodule.total_steps
        cli.model.trainer, cli.trainer.datamodule = cli.trainer, cli.datamodule  # type: ignore[attr-defined]
        self.measure = measure_of(cli.model)
        self.secret_variables |= setup.secret_variables
        os.environ.update(self.secret_variables)

    def check(self, name: str, values: Mapping[str, Any]) -> Setup:
        overrides = tuple(as_overrides(values, self.setup.settings))
        if overrides not in self.checked:
            with quiet():
                flags = [*self.flags, *overrides]
                self.checked[overrides] = check_setup(name, self.layers, flags, self.folder)[0]
        setup = self.checked[overrides]
        return replace(setup, variant=name, settings=setup.settings | {"variant": name})


def _task(cli: FitCLI) -> Task:
    data = cli.datamodule
    return Task(
        has_continuous_actions=not all(entry.categorical for entry in data.spaces.action),
        is_language=data.is_text,
        rows=data.rows * cli.trainer.world_size,
        sequence_length=cli.model.agent.sequence_length,
    )


def _as_asked(options: argparse.Namespace, start: Start) -> Tuning:
    """The search that the flags describe, with no trial yet."""
    pins = [text.partition("=") for text in options.fix]
    given = {full_name(name, start.values): _value(name, text) for name, has, text in pins if has}
    if given:
        start.pin(given)
    searched = list(flatten(read_config(options.space))) if options.space else []
    searched += [text.partition("=")[::2] for text in options.search]
    fixed = [name for name, _, _ in pins]
    has_metric = bool(options.metric)
    request = read_request(searched, fixed, not options.no_builtin, start.values, has_metric)
    space = request.space(builtin_space(start.values, start.task))
    key = options.metric or start.measure.key
    goal = Goal(key, start.measure.limits, options.lower_is_better, has_metric)
    setup = _with_choices_checked(start, request)
    return Tuning(start.folder, setup, request.record, space, goal, start.total_steps)


def _value(name: str, text: str) -> Any:
    try:
        value = parse_yaml(text)
    except yaml.YAMLError as error:
        raise SettingError(f"--fix {name}: {error}") from error
    if not text:
        raise SettingError(f"--fix {name}= has no value; give one, or leave out the =")
    secrets.notice({name.rpartition(".")[2]: value})
    return value


def _with_choices_checked(start: Start, request: Request) -> Setup:
    """The start, with digests of the code and the files that the user's choices name."""
    code, sources = dict(start.setup.code), dict(start.setup.sources)
    for values in request.extremes():
        label = " with ".join(f"{name}={as_typed(value)}" for name, value in values.items())
        try:
            setup = start.check("start", values)
        except PPOError as error:
            raise SettingError(f"cannot search {label}: {error}") from error
        code |= setup.code
        own = setup.sources.items() - start.setup.sources.items()
        sources |= {f"{name} of {label}": digest for name, digest in sorted(own)}
    return replace(start.setup, code=code, sources=sources)


def _opening(tuning: Tuning) -> Iterator[str]:
    within = f", within the limits on {', '.join(tuning.goal.limits)}" if tuning.goal.limits else ""
    yield (
        f"Tuning {tuning.start.env_id} in {tuning.folder}, for {tuning.goal.metric.name} after "
        f"{tuning.total_steps:,} steps{within}:"
    )
    width = max(map(len, tuning.space))
    yield from (f"  {name:<{width}}  {each}" for name, each in tuning.space.items())
    if done := sum(trial.is_settled and trial.status != "refused" for trial in tuning.trials):
        yield f"{done} trials are done already, and {tuning.seconds / 60:.1f} minutes are spent."


def _limits(options: argparse.Namespace) -> Limits:
    trials = DEFAULT_TRIALS if options.trials is options.minutes is None else options.trials
    if trials is not None:
        require_range("trials", trials, 1, MAX_TRIALS)
    if options.minutes is not None:
        require_positive("minutes", options.minutes)
    machines.check_flags(options)
    require_range("top", options.top, 1)
    require_range("seeds", options.seeds, 2, 1000)
    if options.lower_is_better and not options.metric:
        raise SettingError("--lower_is_better needs a --metric")
    return Limits(trials, options.minutes, options.jobs or 1, options.top, options.seeds)


def _parser() -> argparse.ArgumentParser:
    parser = PlainParser(
        prog="ppo-lightning tune",
        description="Search for better settings, and test the best on fresh seeds.",
        epilog="Any other flag is fit's, and shapes the starting config. The search may leave it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    several: dict[str, Any] = {"action": "append", "default": []}
    add("--run_dir", help="The search's folder. The same command continues it.")
    add("--trials", type=int, help=f"With the start. {DEFAULT_TRIALS} unless --minutes is given.")
    add("--minutes", type=float, help="For trials and reruns, over all commands in the folder.")
    machines.add_flags(parser)
    add(
        "--search",
        metavar="NAME=RANGE",
        help="A range of your own: 0.1..0.3, log:1e-4..1e-2 or '[tanh, relu]'.",
        **several,
    )
    add("--space", metavar="FILE", help="A YAML file of such names and ranges.")
    add("--fix", metavar="NAME[=VALUE]", help="Pin a setting, or a component.", **several)
    add("--no_builtin", action="store_true", help="Search only your own ranges.")
    add("--no_pruning", action="store_true", help="Run every trial to its end.")
    add("--top", type=int, default=3, help="Trials to rerun on fresh seeds.")
    add("--seeds", type=int, default=3, help="Fresh seeds for each of those, and for the start.")
    add("--metric", metavar="KEY", help="What to rank by. By default what picks best.ckpt.")
    add("--lower_is_better", action="store_true", help="As for a cost.")
    add("--resume", choices=["auto"], help=argparse.SUPPRESS)  # fit's, and what tune does anyway
    return parser
