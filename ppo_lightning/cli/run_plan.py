"""From ``fit``'s arguments to where the run lives, what it continues, and its layers of config."""

import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_info

from ppo_lightning.cli.parsing import as_meant
from ppo_lightning.cli.plain_parser import PlainParser
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.runtime import lifeline
from ppo_lightning.storage import checkpoints, digests, names, secrets
from ppo_lightning.storage.config_files import read_config
from ppo_lightning.storage.keeping import require_nothing_to_lose
from ppo_lightning.storage.migrations import migrate_config
from ppo_lightning.storage.settings import are_the_same, changes, unwrapped
from ppo_lightning.storage.yaml_text import dump_yaml, parse_yaml

#: Settings of one invocation. They stay out of config.yaml, so that it can start other runs.
PLACEMENT = ("run_dir", "resume", "ckpt_path")
#: Settings that say what a warm start began with. Only its config.yaml has them.
START = ("init_from", "init_digest", "reset_critic", "reset_noise")
#: Settings that are needed before the parser can be given its layers.
PLANNED = ("run_dir", "resume", "ckpt_path", "init_from", "init_digest")
#: What may differ on a resume. The checkpoint would overrule the rest, or no longer fit it.
CHANGEABLE = """
    trainer checkpoint_seconds eval_every eval_episodes threads report
    data.total_steps data.num_envs data.rollout_steps data.info_keys
    data.backend data.num_workers data.worker_timeout ray
    model.learning_rate model.schedules model.update_epochs model.minibatch_size model.compile
    model.max_grad_norm model.max_kl model.normalize_advantages model.recompute_advantages
    model.critic_warmup_steps model.estimator.gamma model.estimator.gae_lambda
    model.policy_loss.target_kl model.agent.freeze_normalizer model.accumulation
    model.agent.responses_per_pass model.agent.gradient_checkpointing data.eval_prompts
""".split()  # noqa: SIM905
# Lightning starts the other DDP processes with the same arguments; all must pick one folder.
NEW_FOLDER_VARIABLE = "PPO_LIGHTNING_NEW_RUN_DIR"


@dataclass
class RunPlan:
    args: list[str]  #: configs first, so that flags beat them whatever the order typed
    run_dir: Path
    checkpoint: Path | None  #: the one to continue from
    saved_config: dict[str, Any] | None  #: that checkpoint's
    may_exist: bool
    edited_config: dict[str, Any] | None = None  #: the run's config.yaml, where that differs
    alone: bool = False  #: it starts its own processes, whatever job it is in
    inherits: bool = False  #: the first of ``args`` is an earlier run's config
    folder_state: Any = None  #: of the files in ``run_dir`` that the plan was made from
    sources: Sequence[str] = ()  #: the runs and checkpoints that it names

    @property
    def is_outdated(self) -> bool:
        return bool(self.folder_state) and self.folder_state != _folder_state(self.run_dir)


def plan_run(args: list[str]) -> RunPlan:
    given, configs, flags = _sorted_out(args)
    if given.get("resume", "auto") != "auto" or ("resume" in given and "run_dir" not in given):
        raise SettingError("use --resume=auto together with --run_dir")

    run_dir = Path(given["run_dir"]).expanduser() if "run_dir" in given else None
    seen = _folder_state(run_dir)
    checkpoint, may_exist = None, "resume" in given
    if run_dir and may_exist and names.last_checkpoint(run_dir).exists():
        checkpoint = names.last_checkpoint(run_dir)
    elif "ckpt_path" in given:
        if "init_from" in given and "init_digest" not in given:
            raise SettingError(
                "--ckpt_path continues a run and --init_from starts a new one; give one"
            )
        checkpoint = checkpoints.find_checkpoint(given["ckpt_path"])
        home = checkpoint.absolute().parent.parent
        if run_dir is None and checkpoint.absolute() == names.last_checkpoint(home):
            run_dir = checkpoint.parent.parent if len(checkpoint.parts) > 2 else home
            seen = _folder_state(run_dir)
        may_exist |= (
            run_dir is not None and names.last_checkpoint(run_dir).resolve() == checkpoint.resolve()
        )

    continues = bool(run_dir and checkpoint and names.is_checkpoint_of(run_dir, checkpoint))
    if run_dir and may_exist and not continues:
        require_nothing_to_lose(run_dir)
    saved = _saved_config(checkpoint) if checkpoint else None
    edited = _edited_config(run_dir, saved) if run_dir and saved and continues else None
    base = edited or saved
    if saved is not None:
        _keep_start(given, saved)
    elif "init_from" in given:
        base = _inherited(given)
    return RunPlan(
        [*as_flags([base, *configs, given]), *flags],
        run_dir or _new_folder(),
        checkpoint,
        saved,
        may_exist,
        edited,
        lifeline.in_study(),
        bool(base),
        seen,
        [given[key] for key in ("run_dir", "ckpt_path", "init_from") if key in given],
    )


def _sorted_out(args: list[str]) -> tuple[dict[str, str], list[dict[str, Any]], list[str]]:
    """The settings that the plan depends on, the configs without those, and the other flags."""
    parser = PlainParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    for name in PLANNED:
        parser.add_argument(f"--{name}")
    known, flags = parser.parse_known_args(as_meant(args))
    configs = [read_config(name) for name in known.config]
    typed = {key: value for key in PLANNED if (value := getattr(known, key)) is not None}
    given: dict[str, Any] = {}
    for layer in (*configs, typed):
        if "init_from" in layer:  # an earlier layer's digest is of another parent
            given.pop("init_digest", None)
        given |= {key: layer.pop(key) for key in PLANNED if key in layer}
    given = {key: str(value) for key, value in given.items() if str(value) not in ("None", "null")}
    return given, configs, flags


def _inherited(given: dict[str, str]) -> dict[str, Any]:
    """The settings that a warm start takes from its parent. A stored config has them already."""
    if "init_digest" in given:
        return {}
    text = checkpoints.read_checkpoint(given["init_from"], lazily=True).get("config")
    config = migrate_config(parse_yaml(text or "{}"))
    # Its name, limits, loggers and own start belong to that run.
    return {
        key: value for key, value in config.items() if key not in ("trainer", "variant", *START)
    }


def _keep_start(given: dict[str, str], saved: dict[str, Any]) -> None:
    """A resume needs no parent, which may have moved or gone on training."""
    first, named = saved.get("init_from"), given.pop("init_from", None)
    given.pop("init_digest", None)
    if (
        first
        and named
        and Path(first).exists()
        and Path(first) != Path(named).expanduser().resolve()
    ):
        raise SettingError(
            f"init_from was {first} and cannot change on a resume; choose another --run_dir"
        )


def start_of(config: Any, saved: dict[str, Any] | None) -> dict[str, Any]:
    """What config.yaml says about a warm start, so that it repeats the run."""
    if saved is not None:
        return {key: saved[key] for key in START if key in saved}
    if not config.init_from:
        if config.reset_critic or config.reset_noise:
            raise SettingError("--reset_critic and --reset_noise need --init_from")
        return {}
    parent = Path(config.init_from).expanduser().resolve()
    try:
        weights = checkpoints.read_checkpoint(parent, lazily=True)["state_dict"]
    except SettingError as error:
        raise SettingError(f"init_from: {error}, with --init_from") from error
    digest = digests.of_tensors(filter(torch.is_tensor, weights.values()))
    if config.init_digest not in (None, digest):
        raise SettingError(
            f"the config's run started from other weights than {parent} holds now. Give "
            "--init_from a copy of those, or that same path to start from today's"
        )
    return {key: config[key] for key in START} | {"init_from": str(parent), "init_digest": digest}


def as_flags(configs: Sequence[dict[str, Any] | None]) -> list[str]:
    return [f"--config={dump_yaml(config, one_line=True)}" for config in configs if config]


def drop_repeated_appends(inherited: Any, config: Any) -> None:
    """A command that appends to a list is run again on a resume, over the list that it made."""
    for key, before in inherited.items():
        now = config.get(key)
        if isinstance(before, list) and isinstance(now, list) and len(now) > len(before):
            added = now[len(before) :]
            kept = before[: -len(added)] + added  # which may give a secret again
            if now[: len(before)] == before and not changes(_plain(before), _plain(kept)):
                config[key] = kept


def _plain(items: list[Any]) -> dict[str, Any]:
    return {"items": [each.as_dict() if isinstance(each, Namespace) else each for each in items]}


def report_edits(plan: RunPlan, config: dict[str, Any]) -> None:
    """Say what becomes of each change to the run's config.yaml."""
    if plan.saved_config is None or plan.edited_config is None:
        return
    path = plan.run_dir / names.CONFIG
    unused = changes(plan.edited_config, config)
    for key in changes(plan.saved_config, plan.edited_config):
        if key in unused and unused[key] is not None:
            warn(f"{path} sets {key} to {unused[key]!r}, and this command's settings overrule it.")
        else:
            rank_zero_info(f"Taking {key} from {path}, which was changed.")


def require_resumable(saved: dict[str, Any], config: dict[str, Any]) -> None:
    """Refuse a changed setting that resuming could not honour."""
    for key, before in changes(unwrapped(saved), unwrapped(config)).items():
        if not any(key == free or key.startswith(f"{free}.") for free in CHANGEABLE):
            raise SettingError(
                f"{key} was {before!r} and cannot change on a resume; leave out the flag or the "
                "config that changes it, or start a new run from these weights with --init_from"
            )


def _saved_config(path: Path) -> dict[str, Any]:
    checkpoint = checkpoints.read_checkpoint(path, lazily=True)
    if "optimizer_states" not in checkpoint:
        raise SettingError(
            f"{path} holds a policy alone; resume from last.ckpt, or use it with --init_from"
        )
    if not checkpoint.get("config"):
        raise SettingError(
            f"{path} was made in Python; continue it there with trainer.fit(ckpt_path=...)"
        )
    config = migrate_config(parse_yaml(checkpoint["config"]))
    secrets.notice(config)  # an earlier release stored them
    return config


def _edited_config(run_dir: Path, saved: dict[str, Any]) -> dict[str, Any] | None:
    path = run_dir / names.CONFIG
    if not path.is_file():
        return None
    config = {key: value for key, value in read_config(str(path)).items() if key not in PLACEMENT}
    return None if are_the_same(saved, config) else config


def _folder_state(run_dir: Path | None) -> list[tuple[int, int] | None]:
    files = [names.last_checkpoint(run_dir), run_dir / names.CONFIG] if run_dir else []
    stats = (path.stat() if path.is_file() else None for path in files)
    return [stat and (stat.st_ino, stat.st_mtime_ns) for stat in stats]


def _new_folder() -> Path:
    if os.environ.get("LOCAL_RANK", "0") == "0" or NEW_FOLDER_VARIABLE not in os.environ:
        # A sweep's agent gives each trial its id.
        trial = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
        os.environ[NEW_FOLDER_VARIABLE] = (
            f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{trial or uuid.uuid4().hex[:4]}"
        )
    return Path(os.environ[NEW_FOLDER_VARIABLE])
