"""LoRA adapters: new ones, or those that a model's folder holds."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ppo_lightning.errors import SettingError, first_line, warn
from ppo_lightning.language import pretrained


class Lora(NamedTuple):
    rank: int
    alpha: float | None
    targets: Sequence[str] | None


def base_of(name: str) -> str | None:
    """The model that ``name`` adapts, if it is an adapter."""
    source = pretrained.expanded(name)
    try:
        found = pretrained.library("transformers.utils").find_adapter_config_file(source)
    except (OSError, ValueError):
        return None  # loading it as a model says what is wrong
    if found is None:
        return None
    try:
        config = pretrained.library("peft").PeftConfig.from_pretrained(source)
    except (ValueError, TypeError, KeyError) as error:
        raise SettingError(f"cannot read {found} ({first_line(error)[:300]})") from error
    if config.peft_type != "LORA":
        raise SettingError(f"'{name}' is an adapter of another kind than LoRA; merge it first")
    if not config.base_model_name_or_path:
        raise SettingError(f"{found} needs the model that it adapts as base_model_name_or_path")
    return str(config.base_model_name_or_path)


class Adapters:
    """Freezes a model, and adds adapters in place: those saved as ``start``, or else new ones.

    It is no module, since peft's wrapper would register every weight a second time.
    """

    def __init__(self, model: nn.Module, start: str | None, lora: Lora | None) -> None:
        if start is None:
            assert lora is not None
            alpha = lora.alpha or lora.rank
            self.wrapper = pretrained.with_lora(model, lora.rank, alpha, lora.targets)
        else:
            self.wrapper = _load(model, start)
            _warn_if_unlike(self.wrapper.active_peft_config, lora, start)
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.first = None if start is None else [each.detach().clone() for each in self.trained]

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Inside it, the model is the one that training started from."""
        if self.first is None:
            with self.wrapper.disable_adapter():
                yield
            return
        now = [each.data for each in self.trained]
        try:
            for parameter, first in zip(self.trained, self.first, strict=True):
                parameter.data = first.to(parameter.device)
            yield
        finally:
            for parameter, data in zip(self.trained, now, strict=True):
                parameter.data = data

    def merge(self) -> None:
        self.wrapper.merge_and_unload()

    def save(self, folder: Path) -> None:
        self.wrapper.save_pretrained(str(folder), save_embedding_layers=False)
        config = copy.copy(self.wrapper.active_peft_config)
        base = Path(config.base_model_name_or_path)
        if base.is_dir():  # so that the adapter loads from any working directory
            config.base_model_name_or_path = str(base.resolve())
        config.task_type, config.inference_mode = "CAUSAL_LM", True
        config.save_pretrained(str(folder))


def _load(model: nn.Module, name: str) -> Any:
    peft = pretrained.library("peft")
    try:
        # Adapters start at random before they are read, which need not move the run's generator.
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("error", ".*missing adapter keys")
            return peft.PeftModel.from_pretrained(
                model, pretrained.expanded(name), is_trainable=True, torch_device="cpu"
            ).eval()
    except Exception as error:  # peft, safetensors and the Hub each have their own
        reason = first_line(error)[:300]
        raise SettingError(f"cannot load the adapter '{name}' ({reason})") from error


def _warn_if_unlike(config: Any, lora: Lora | None, name: str) -> None:
    if lora is None:
        return
    same_targets = lora.targets is None or set(lora.targets) == set(config.target_modules)
    if lora.rank != config.r or lora.alpha not in (None, config.lora_alpha) or not same_targets:
        warn(
            f"'{name}' is an adapter of rank {config.r}, and training continues it as it is, "
            "whatever lora_rank, lora_alpha and lora_targets say. For a new adapter, merge this "
            "one into its model first."
        )
