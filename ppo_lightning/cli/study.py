"""``study``: check every variant as ``fit`` would, then run what is missing."""

import argparse
import os
import re
from collections import Counter
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from ppo_lightning.cli import machines
from ppo_lightning.cli.assembly import FitCLI
from ppo_lightning.cli.plain_parser import PlainParser
from ppo_lightning.cli.setups import check_setup, quiet
from ppo_lightning.errors import PPOError, SettingError
from ppo_lightning.reports.runs import STUDY_FILE, read_record
from ppo_lightning.storage import names
from ppo_lightning.storage.config_files import find_config
from ppo_lightning.storage.files import require_writable
from ppo_lightning.storage.migrations import with_linear_critics
from ppo_lightning.storage.settings import flatten
from ppo_lightning.studies.claims import claimed
from ppo_lightning.studies.file import KEYS, RESERVED, Layers, Study, read_study
from ppo_lightning.studies.jobs import (
    SETTLED,
    Job,
    earlier_configs,
    has_earlier_defaults,
    job_files,
    make_folder,
    variant_folder,
)
from ppo_lightning.studies.queue import JobList
from ppo_lightning.studies.results import write_results
from ppo_lightning.studies.running import exit_if_stopped, run_jobs
from ppo_lightning.studies.setups import Setup

RANDOM_EPISODES = 20


def study(args: list[str]) -> None:
    options, flags = _parser().parse_known_args(args)
    machines.check_flags(options)
    for flag in flags:
        if flag.lstrip("-").partition("=")[0] in (*RESERVED, "config", "data.env_id"):
            raise SettingError(
                f"{flag} is for the study file to set; use its keys {', '.join(KEYS)}"
            )
    index, shards = _shard(options.shard)
    folder = Path(options.run_dir or Path("runs", find_config(options.file).stem)).expanduser()
    kept = earlier_configs(folder)
    whole = read_study(options.file, lambda variant: variant_folder(folder, variant).exists(), kept)
    chosen = whole.subset(options.variants, options.envs, options.seeds)
    if _holds_other_files(folder):
        raise SettingError(f"{folder} holds something other than a study; choose another folder")

    require_writable(folder)
    variables = dict(os.environ)  # checking seeds this process, and says so there
    random_returns = read_record(folder / STUDY_FILE).get("random_returns", {})
    with quiet():
        wanted, listed = _jobs(whole, chosen, flags, folder, random_returns)
    # Seed by seed, so that a study that is cut short has something on every variant.
    mine = sorted(wanted, key=lambda job: chosen.seeds.index(job.seed))[index::shards]
    with ExitStack() as stack:
        place = stack.enter_context(machines.opened(options))
        make_folder(folder)
        stack.enter_context(claimed(folder, mine, listed))
        _announce(kept, chosen)
        todo = _left_to_do(mine)
        write_results(folder, whole, listed, random_returns)
        stopped_by = run_jobs([JobList(todo)], place, folder.resolve().name, variables)
        runs = write_results(folder, whole, listed, random_returns)

    counts = ", ".join(f"{n} {status}" for status, n in Counter(r.status for r in runs).items())
    print(f"{counts}. See {folder / names.RESULTS} and {folder / names.REPORT}.")
    exit_if_stopped(stopped_by)
    if left := sum(job.status not in SETTLED for job in mine):
        raise PPOError(f"{left} of {len(mine)} runs did not finish; the same command retries them")


def _holds_other_files(folder: Path) -> bool:
    """Whether a study would write over something."""
    is_study = (folder / STUDY_FILE).exists() or any(job_files(folder))
    in_the_way = [names.CONFIG] if is_study else [names.CONFIG, names.RESULTS, names.REPORT]
    return folder.is_file() or any((folder / name).exists() for name in [*in_the_way, names.TUNING])


def _announce(kept: dict[str, dict[str, Any]], chosen: Study) -> None:
    for name, config in kept.items():
        if any(config in layers for layers in chosen.variants.values()):
            print(f"The study keeps the {name} config it began with. A new --run_dir gets today's.")


def _left_to_do(jobs: list[Job]) -> list[Job]:
    """Outdated runs are moved out of the way."""
    for job in jobs:
        if change := job.change():
            print(f"{job}: {change}. The earlier run is kept in {job.set_aside()}.")
        elif job.status in SETTLED:
            job.complete_record()
    todo = [job for job in jobs if job.status not in SETTLED]
    print(f"{len(jobs)} runs: {len(jobs) - len(todo)} done already, {len(todo)} to go.", flush=True)
    if any(job.setup.earlier_defaults for job in todo):
        print("The study keeps the default that it began with: value_head is null unless set.")
    return todo


def _parser() -> argparse.ArgumentParser:
    parser = PlainParser(
        prog="ppo-lightning study",
        description="Train variants x environments x seeds, and compare them.",
        epilog="Any other flag, such as --data.total_steps=20000, goes to every run.",
        allow_abbrev=False,
    )
    parser.add_argument("file", help="A study file, or a shipped name such as studies/lambda.")
    parser.add_argument("--run_dir", help="The study's folder. By default runs/<its name>.")
    machines.add_flags(parser)
    parser.add_argument("--shard", default="0/1", help="I/N: do the I-th of N shares of the runs.")
    for name in ("variants", "envs", "seeds"):
        parser.add_argument(
            f"--{name}", nargs="+", action="extend", default=[], help=f"Only these {name}."
        )
    return parser


def _shard(text: str) -> tuple[int, int]:
    """N stands for 0, so arrays that count from 0 and from 1 both cover every share."""
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", text)
    if not match or int(match[1]) > int(match[2]):
        raise SettingError(f"--shard={text} is not I/N with I from 0 to N-1, or from 1 to N")
    return int(match[1]) % int(match[2]), int(match[2])


def _jobs(
    whole: Study, chosen: Study, flags: list[str], folder: Path, random_returns: dict[str, float]
) -> tuple[list[Job], list[Job]]:
    """The chosen jobs, and those to report: the chosen, and any that an earlier call ran."""
    wanted, listed, measured = [], [], set()
    earlier_defaults = has_earlier_defaults(folder)
    for (variant, layers), env_id in product(whole.variants.items(), whole.envs):
        asked = variant in chosen.variants and env_id in chosen.envs
        if not (asked or variant_folder(folder, variant).exists()):
            continue
        with nullcontext() if asked else suppress(SettingError):
            setup, cli = _check(variant, layers, env_id, flags, folder, earlier_defaults)
            jobs = [Job(setup, seed, folder) for seed in whole.seeds]
            if earlier_defaults and not _sets_value_head(layers, flags):
                jobs = _under_earlier_defaults(jobs)
            own = [job for job in jobs if asked and job.seed in chosen.seeds]
            # What has outdated a run may have changed the environment too.
            is_stale = setup.env_id not in measured and any(job.change() for job in own)
            if asked and (is_stale or setup.env_id not in random_returns):
                returns = cli.datamodule.evaluate(cli.model.agent.eval(), RANDOM_EPISODES, 0, True)
                random_returns[setup.env_id] = fmean(returns)
                measured.add(setup.env_id)
            wanted += own
            listed += [job for job in jobs if job in own or job.status != "pending"]
    return wanted, listed


def _check(
    variant: str,
    layers: Layers,
    env_id: str | None,
    flags: list[str],
    folder: Path,
    earlier_defaults: bool,
) -> tuple[Setup, FitCLI]:
    place = [{"data": {"env_id": env_id}}] if env_id else []
    layers = [*layers, *place, {"seed_everything": 0}]
    try:
        return check_setup(variant, layers, flags, folder, earlier_defaults)
    except PPOError as error:
        where = f" on {env_id}" if env_id else ""
        raise SettingError(f"variant '{variant}'{where}: {error}") from error


def _under_earlier_defaults(jobs: list[Job]) -> list[Job]:
    if any(job.status != "pending" and not job.change() for job in jobs):
        return jobs  # its agent has no critic to change, or a default of its own
    setup = replace(jobs[0].setup, settings=with_linear_critics(jobs[0].setup.settings))
    return [replace(job, setup=setup) for job in jobs]


def _sets_value_head(layers: Layers, flags: list[str]) -> bool:
    """The agent's, and not a stream's."""
    keys = [key for layer in layers for key, _ in flatten(layer)]
    return any("agent" in text and "value_head" in text for text in [*keys, *flags])
