"""Playing a saved policy in its environment, or in a changed one."""

import importlib.util
import os
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from ppo_lightning.acting import Acting
from ppo_lightning.errors import SettingError, missing_extra, require_range
from ppo_lightning.language import summary
from ppo_lightning.language.rewards import Reward
from ppo_lightning.language.rollouts import TokenRollouts
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.gym_rollouts import GymRollouts
from ppo_lightning.rollouts.video import record_first_episode
from ppo_lightning.runtime import randomness
from ppo_lightning.storage import checkpoints
from ppo_lightning.storage.recipes import from_recipe, import_subclass
from ppo_lightning.storage.secrets import with_secrets
from ppo_lightning.storage.trust import reading_runs
from ppo_lightning.workflows.policy import TextPolicy, policy_from
from ppo_lightning.workflows.repeats import Watched


def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: int = 10,
    seed: int = 0,
    env_id: str | None = None,
    env_kwargs: dict[str, Any] | None = None,
    prompts: str | None = None,
    sample: bool = False,
    video: str | None = None,
    record: str | None = None,
    against: str | None = None,
    pass_at: int | None = None,
    pass_score: float = 1.0,
    pass_reward: str | None = None,
    trust: bool = False,
) -> dict[str, Any]:
    """Play a saved policy, and report its raw returns.

    Args:
        run: A run folder or a checkpoint.
        episodes: How many whole episodes to play. A language model answers so many prompts, but
            none twice unless it samples.
        seed: Seeds the environment and any sampling.
        env_id: Another environment with the same spaces.
        env_kwargs: Arguments for the environment, laid over the run's own.
        prompts: For a language model, a file of other prompts.
        sample: Sample actions instead of taking the likeliest.
        video: Also film the first episode into this .mp4 file.
        record: Also write the episodes into this .npz file, as demonstrations.
        against: In a game, the opponent: random, a run folder or a checkpoint.
        pass_at: For a language model, sample this many responses to each of ``episodes`` prompts,
            and report pass@k up to it.
        pass_score: The reward with which a response passes.
        pass_reward: The name of the reward that decides it. By default, their weighted sum.
        trust: Allow importing a module that lies in the run's own folder.
    """
    require_range("episodes", episodes, 1)
    require_range("seed", seed, 0, 2**31 - 2**20)
    if pass_at is not None:
        require_range("pass_at", pass_at, 1)
    elif pass_reward is not None or pass_score != 1:
        raise SettingError("--pass_score and --pass_reward need --pass_at; add it")
    with reading_runs(run, against, trust=trust):
        checkpoint = checkpoints.read_checkpoint(run)
        policy = policy_from(checkpoint)
        saved = checkpoint[checkpoints.KEY]["data"]
        if saved is None and isinstance(policy, TextPolicy):
            raise SettingError(
                "this run's reward or prompts were Python objects that a checkpoint cannot "
                "hold; call TokenRollouts.evaluate with load_policy(run).agent"
            )
        data = _data(saved, env_id, with_secrets(env_kwargs))
        data.read_as(policy.spaces)
        for flag, given in (("--prompts", prompts), ("--pass_at", pass_at)):
            if given is not None and not isinstance(data, TokenRollouts):
                raise SettingError(f"{flag} is for language models; leave it out")
        if video is not None and importlib.util.find_spec("imageio_ffmpeg") is None:
            raise missing_extra("video", "--video")
        if against is not None and not policy.spaces.teams:
            raise SettingError("--against is for games with many agents; leave it out")
        if video is not None and not policy.spaces.teams:
            _add_film(data, Path(video))
        randomness.seed_globals(seed)
        details: dict[str, Any] = {}
        if isinstance(data, TokenRollouts) and prompts is not None:
            data.eval_prompts = prompts
        if isinstance(data, TokenRollouts) and record is None and (pass_at or _is_stock(data)):
            passing = None if pass_at is None else summary.Passing(pass_at, pass_score, pass_reward)
            returns, details = data.assess(policy.agent, episodes, seed, sample, passing)
        elif record is None and policy.spaces.teams:
            details = data.match(policy.agent, episodes, seed, sample, against, video)  # type: ignore[attr-defined]
            returns = details.pop("returns")
        elif record is None:
            returns, details = _play(data, policy.agent, episodes, seed, sample)
        elif not isinstance(data, GymRollouts):
            raise SettingError(
                f"--record needs GymRollouts, and this run has {type(data).__name__}; leave it out"
            )
        elif Path(record).suffix != ".npz":
            raise SettingError(f"--record must end in .npz, and is '{record}'")
        else:
            returns = data.record(policy.agent, episodes, seed, record, sample)
    return {
        "mean_return": fmean(returns),
        "std_return": pstdev(returns),
        "returns": returns,
        "episodes": len(returns),
        **details,
    }


def _play(
    data: Rollouts, agent: Acting, episodes: int, seed: int, sample: bool
) -> tuple[list[float], dict[str, Any]]:
    """The returns, and whether they are all of one episode, which is a sample of one."""
    if type(data).evaluate is not GymRollouts.evaluate:  # the user's may need the agent itself
        return data.evaluate(agent, episodes, seed, sample), {}
    watched: Any = Watched(agent)
    returns = data.evaluate(watched, episodes, seed, sample)
    repeated = watched.played_one_episode and len(returns) > 1 and len(set(returns)) == 1
    return returns, {"one_episode_repeated": True} if repeated else {}


def _is_stock(data: TokenRollouts) -> bool:
    """A subclass's own way to evaluate is kept, though it gives only returns."""
    kind = type(data)
    return (kind.evaluate, kind.respond) == (TokenRollouts.evaluate, TokenRollouts.respond)


def _add_film(data: Rollouts, path: Path) -> None:
    if not isinstance(data, GymRollouts) or data.backend not in ("sync", "async"):
        raise SettingError(
            "--video needs the sync or async back end; leave it out, or film load_policy(run) in "
            "an environment of your own"
        )
    data.env_kwargs["render_mode"] = "rgb_array"
    data.wrappers.append(record_first_episode(path))


def _data(saved: Any, env_id: str | None, env_kwargs: dict[str, Any] | None) -> Rollouts:
    if saved is None:
        if env_id is None:
            raise SettingError("this run's environment was made in Python; name one with --env_id")
        return GymRollouts(env_id, env_kwargs=env_kwargs)
    # Arguments meant for one environment would mostly be refused by another.
    if env_id is not None and saved["init_args"].get("env_id", env_id) != env_id:
        saved["init_args"]["env_id"] = env_id
        saved["init_args"].pop("env_kwargs", None)
    stored = (saved["init_args"].get("env_kwargs") or {}).get("items", {})
    for key in env_kwargs or ():  # a secret that is given again needs no variable
        stored.pop(key, None)
    allowed = import_subclass(saved["class_path"], Rollouts).argument_classes
    data: Rollouts = from_recipe(saved, Rollouts, (*allowed, Reward))
    if hasattr(data, "env_id") and hasattr(data, "env_kwargs"):
        data.env_id = env_id or data.env_id
        data.env_kwargs |= env_kwargs or {}
    elif env_id or env_kwargs:
        raise SettingError(
            f"{type(data).__name__} takes no --env_id or --env_kwargs; leave them out"
        )
    return data
