"""Where ``fit`` runs, if the user has not said: which device, and who starts the processes."""

import os
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.runtime import slurm


def make_trainer(given: dict[str, Any], alone: bool, prefers_cpu: Callable[[], bool]) -> Trainer:
    given = given | {"max_time": _duration(given["max_time"])}
    single = str(given["devices"]) == "1" and given["num_nodes"] == 1
    unasked = given["accelerator"] == "auto" and single and given["precision"] != "16-mixed"
    if unasked and _has_accelerator() and prefers_cpu():
        given["accelerator"] = "cpu"
        rank_zero_info(
            "This small network is faster on the CPU; --trainer.accelerator=gpu moves it."
        )

    plugins = given["plugins"] or []
    plugins = plugins if isinstance(plugins, list) else [plugins]
    if not _left_to_slurm(plugins, given["strategy"]):
        return Trainer(**given)
    # Lightning would take the number of processes from the job, whatever ``devices`` says.
    if alone or single or (slurm.tasks() == 1 and given["num_nodes"] == 1):
        rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))  # type: ignore[attr-defined]
        given["plugins"] = [*plugins, LightningEnvironment()]
    try:
        return Trainer(**given)
    except RuntimeError as error:
        raise SettingError(
            f"the SLURM job does not fit the Trainer ({first_line(error)}); ask for as many tasks "
            "as num_nodes times devices"
        ) from error


def _duration(given: Any) -> Any:
    """Lightning reads only DD:HH:MM:SS, and a clock shows H:MM:SS."""
    if not (isinstance(given, str) and re.fullmatch(r"\d+:\d\d:\d\d", given)):
        return given
    hours, minutes, seconds = map(int, given.split(":"))
    return timedelta(hours=hours, minutes=minutes, seconds=seconds)


def _has_accelerator() -> bool:
    return MPSAccelerator.is_available() or CUDAAccelerator.is_available()


def _left_to_slurm(plugins: list[Any], strategy: Any) -> bool:
    chosen = [*plugins, getattr(strategy, "cluster_environment", None)]
    if any(isinstance(plugin, ClusterEnvironment) for plugin in chosen):
        return False
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()
