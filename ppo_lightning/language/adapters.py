"""LoRA adapters: new ones, or those that a model's folder holds."""

import copy
import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppo_lightning.errors import SettingError, first_line, warn
from ppo_lightning.language import pretrained, weights


class Lora(NamedTuple):
    rank: int
    alpha: float | None
    targets: Sequence[str] | None


class Source(NamedTuple):
    """Where a model comes from."""

    base: str
    revision: str | None = None  #: of the base, on the Hub
    adapter: str | None = None

    def tokenizer(self) -> Any:
        if self.adapter is None:
            return pretrained.load_tokenizer(self.base)
        try:
            return pretrained.load_tokenizer(self.adapter)
        except SettingError:
            pass  # an adapter is often saved without one
        try:
            return pretrained.load_tokenizer(self.base, self.revision)
        except SettingError as error:
            raise SettingError(
                f"'{self.adapter}' is an adapter of '{self.base}': {error}"
            ) from error


def source_of(name: str) -> Source:
    path = pretrained.expanded(name)
    try:
        found = pretrained.library("transformers.utils").find_adapter_config_file(path)
    except (OSError, ValueError):
        found = None  # loading it as a model says what is wrong
    if found is None:
        return Source(name)
    try:
        config = pretrained.library("peft").PeftConfig.from_pretrained(path)
    except (ValueError, TypeError, KeyError) as error:
        raise SettingError(
            f"cannot read {found} ({first_line(error)[:300]}); save or download the adapter again"
        ) from error
    # Some versions of peft import whatever module a Megatron adapter's config names.
    if config.peft_type != "LORA" or config.megatron_config:
        raise SettingError(f"'{name}' is an adapter of another kind than LoRA; merge it first")
    if not config.base_model_name_or_path:
        raise SettingError(f"{found} needs the model that it adapts as base_model_name_or_path")
    return Source(str(config.base_model_name_or_path), config.revision, name)


class Adapters:
    """Freezes a model, and adds adapters in place: those saved as ``start``, or else new ones.

    It is no module, since peft's wrapper would register every weight a second time.
    """

    def __init__(self, model: nn.Module, start: str | None, lora: Lora | None) -> None:
        saved: Mapping[str, Tensor] = {}
        if start is None:
            assert lora is not None
            alpha = lora.alpha or lora.rank
            self.wrapper = pretrained.with_lora(model, lora.rank, alpha, lora.targets)
        else:
            self.wrapper, saved = _load(model, start)
            _warn_if_unlike(self.wrapper.active_peft_config, lora, start)
        self.digest = weights.digest(saved.values())
        self.trained = [each for each in model.parameters() if each.requires_grad]
        self.first = None if start is None else [each.detach().clone() for each in self.trained]
        named = self.wrapper.named_parameters(remove_duplicate=False)
        #: The base's weights that ``start`` replaced, such as embeddings.
        self.replaced = {each for name, each in named if name in saved}

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Inside it, the adapters are as they were when training started."""
        if self.first is not None:
            with weights.swapped(dict(zip(self.trained, self.first, strict=True))):
                yield
            return
        frozen = [each for each in self.trained if not each.requires_grad]
        with self.wrapper.disable_adapter():
            yield
        for parameter in frozen:  # peft has thawed them all
            parameter.requires_grad_(False)

    def merge(self) -> None:
        """An adapter of the embeddings must not reach an output layer that is tied to them."""
        model = self.wrapper.get_base_model()
        configs = (model.config, model.config.get_text_config())
        tied = any(getattr(config, "tie_word_embeddings", False) for config in configs)
        for layer in model.get_output_embeddings().modules():
            if tied and isinstance(layer, pretrained.FullPrecisionLinear):
                layer.weight = nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
        self.wrapper.merge_and_unload()
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        tied = tied and embeddings.weight.equal(head.weight)
        if tied:
            head.weight = embeddings.weight
        for config in configs:
            config.tie_word_embeddings = tied

    def save(self, folder: Path, changed: Container[Tensor]) -> None:
        """With each weight of the base that is ``changed`` or was replaced, which peft loads."""
        self.wrapper.save_pretrained(str(folder), save_embedding_layers=False)
        own = set(self.trained)
        others = {
            name: each.detach().to("cpu", copy=True)
            for name, each in self.wrapper.named_parameters()
            if each not in own and (each in changed or each in self.replaced)
        }
        if others:
            safetensors = pretrained.library("safetensors.torch")
            path = folder / pretrained.library("peft.utils").SAFETENSORS_WEIGHTS_NAME
            both = safetensors.load(path.read_bytes()) | others
            safetensors.save_file(both, path, metadata={"format": "pt"})
        config = copy.copy(self.wrapper.active_peft_config)
        base = Path(config.base_model_name_or_path)
        if base.is_dir():  # so that the adapter loads from any working directory
            config.base_model_name_or_path = str(base.resolve())
        config.task_type, config.inference_mode = "CAUSAL_LM", True
        config.save_pretrained(str(folder))


def _load(model: Any, name: str) -> tuple[Any, dict[str, Tensor]]:
    """peft's handle on the adapters, and the tensors of their file."""
    peft, path = pretrained.library("peft"), pretrained.expanded(name)
    try:
        # Adapters start at random before they are read, which need not move the run's generator.
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            warnings.filterwarnings("ignore", "fan_in_fan_out")
            warnings.filterwarnings("error", ".*missing adapter keys")
            torch.default_generator.manual_seed(0)  # so that each load gives the same model
            saved = peft.load_peft_weights(path, device="cpu")
            _fit_vocabulary(model, saved)
            wrapper = peft.PeftModel.from_pretrained(
                model, path, is_trainable=True, torch_device="cpu"
            )
            weights.hold_in_float32(model, [w for w in model.parameters() if w.requires_grad])
            peft.set_peft_model_state_dict(wrapper, dict(saved))  # again, and now unrounded
    except Exception as error:  # peft, safetensors and the Hub each have their own
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
        raise SettingError(
            f"cannot load the adapter '{name}' ({reason}). Check that its files are whole, and "
            "that its base_model_name_or_path is the model that it was trained on"
        ) from error
    return wrapper.eval(), saved


def _fit_vocabulary(model: Any, saved: Mapping[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds embeddings of the new size."""
    embeddings = model.get_input_embeddings()
    place = next(name for name, layer in model.named_modules() if layer is embeddings)
    names = [
        f"{place}.{within}weight" for within in ("", "base_layer.", "token_adapter.base_layer.")
    ]
    sizes = {len(value) for name, value in saved.items() if name.endswith(tuple(names))}
    for size in sizes - {len(embeddings.weight)}:
        model.resize_token_embeddings(size, mean_resizing=False)
        pretrained.use_full_precision_head(model)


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
