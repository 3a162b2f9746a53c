"""Making an algorithm again from a checkpoint, or from a state dict alone."""

import inspect
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

import jsonargparse
from lightning.pytorch.core.saving import load_hparams_from_tags_csv, load_hparams_from_yaml
from torch import Tensor

from ppo_lightning.algorithms import building
from ppo_lightning.algorithms.continuing import attributes_of, require_same_names
from ppo_lightning.algorithms.episodes import Episodes
from ppo_lightning.algorithms.hyperparameters import current_settings
from ppo_lightning.errors import SettingError, first_line, warn
from ppo_lightning.runtime import private
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import digests, recipes
from ppo_lightning.storage.checkpoints import KEY
from ppo_lightning.storage.descriptions import describe_all, rebuild
from ppo_lightning.storage.secrets import MissingSecret
from ppo_lightning.storage.yaml_text import parse_yaml

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


def make_module(cls: type, checkpoint: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """A new module with the saved components and settings. It names what it cannot restore."""
    record = checkpoint[KEY].get("algorithm")
    if record is None:
        return _from_first_release(cls, checkpoint, overrides)
    if record["class_path"] != recipes.class_path(cls):
        warn(f"The checkpoint was saved by {record['class_path']}, and loads as {cls.__name__}.")
    arguments = _subclass_arguments(cls, checkpoint, record["settings"] | record["arguments"])
    arguments |= _rebuild_each(record["arguments"], but=overrides)
    module = cls(**_accepted(cls, arguments) | dict(overrides))

    settings = current_settings(module)
    lost = {*record["arguments"], *record["unsaved"]} - arguments.keys() - settings.keys()
    if overrides.keys() <= settings.keys():  # a subclass's own argument may decide any setting
        lost |= _assign_later_changes(module, record, but=overrides)
    if lost := lost - overrides.keys():
        warn(
            f"The checkpoint cannot give back {', '.join(sorted(lost))}, so defaults stand in. "
            "Pass each to load_from_checkpoint by name."
        )
    return module


def load_state(module: "OnPolicy", checkpoint: dict[str, Any], strict: bool | None) -> Any:
    module.configure_model()
    module.on_load_checkpoint(checkpoint)
    weights = checkpoint["state_dict"]
    try:
        left = module.load_state_dict(weights, module.strict_loading if strict is None else strict)
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:400]
        raise UnfitWeights(
            f"the saved weights do not fit these components ({reason}). "
            "Give load_from_checkpoint the components that were trained, or strict=False"
        ) from error
    if left.missing_keys or left.unexpected_keys:
        warn(f"Not in the checkpoint: {left.missing_keys}. Not loaded: {left.unexpected_keys}.")
    module.coefficients.reset_outdated(keep=module.schedules)
    # A fit that follows has a new optimiser, so it is another run than the saved one.
    module.started_from = digests.of_tensors(v for v in weights.values() if isinstance(v, Tensor))
    module.parent_variant = checkpoint.get("variant_digest")
    return module.to(next(value.device for value in weights.values() if isinstance(value, Tensor)))


class UnfitWeights(SettingError, RuntimeError):
    """Also a ``RuntimeError``, which is what torch raises for a state dict that does not fit."""


def read_hparams_file(path: Any) -> dict[str, Any]:
    read = load_hparams_from_tags_csv if str(path).endswith(".csv") else load_hparams_from_yaml
    return {name: rebuild(value) for name, value in read(path).items()}


def register_hooks(module: "OnPolicy") -> None:
    module.register_state_dict_pre_hook(_build_new_components)
    module.register_state_dict_post_hook(_note_networks)
    module.register_load_state_dict_pre_hook(_build_as_noted)
    module.register_load_state_dict_post_hook(require_same_names)


def _build_new_components(module: "OnPolicy", *_: Any) -> None:
    """One has no weights to save until it is built."""
    module.find_components()


def _note_networks(module: "OnPolicy", state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A state dict says what its networks were built for, so that a new module can load it."""
    if module.spaces is None:
        return
    metadata[KEY] = {"spaces": module.spaces.to_plain(), "critic": module.has_critic}
    trainer = private.attached_trainer(module)
    if trainer is not None and private.spawns(trainer) and trainer.state.finished:
        # The state dict is all that Lightning sends back from a spawned process.
        metadata[KEY]["progress"] = {
            "env_steps": module.env_steps,
            "seed": module.seed,
            "metrics": module.metrics,
            "episodes": list(module.episodes.latest),
            "attributes": attributes_of(module).capture(),
        }


def _build_as_noted(
    module: "OnPolicy", state: Any, prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    noted = metadata.get(KEY, {})
    if noted and module.spaces is None:
        building.build_networks(module, Spaces.from_plain(noted["spaces"]), critic=noted["critic"])
        module.find_components()
        attributes_of(module)  # which notes how each component starts
    if progress := noted.get("progress"):
        module.env_steps, module.seed = progress["env_steps"], progress["seed"]
        module.metrics, module.episodes = progress["metrics"], Episodes(progress["episodes"])
        attributes_of(module).restore(progress["attributes"], module.device)


def _assign_later_changes(
    module: "OnPolicy", record: dict[str, Any], but: Container[str]
) -> set[str]:
    """Repeat what was assigned after the module was made, and return what cannot be."""
    now = describe_all(current_settings(module))
    changed = {name: value for name, value in record["settings"].items() if now.get(name) != value}
    possible = _rebuild_each({name: changed[name] for name in changed.keys() & now.keys()}, but)
    for name, value in possible.items():
        setattr(module, name, value)
    return (changed.keys() - possible.keys()) | (set(record["unsaved"]) & now.keys())


def _rebuild_each(described: Mapping[str, Any], but: Container[str]) -> dict[str, Any]:
    made = {}
    for name, value in described.items():
        if name not in but:
            try:
                made[name] = rebuild(value)
            except MissingSecret:
                raise
            except SettingError:  # such as a class that was defined inside a function
                continue
    return made


def _from_first_release(cls: type, checkpoint: dict[str, Any], overrides: Mapping[str, Any]) -> Any:
    """It kept the agent's recipe, and the config of a run that the command line had started."""
    arguments = _subclass_arguments(cls, checkpoint, {})
    config = parse_yaml(checkpoint.get("config") or "{}").get("model", {}).get("init_args")
    if config:
        arguments |= _from_config(cls, {k: v for k, v in config.items() if k not in overrides})
    else:
        warn(
            "This checkpoint is from a release that saved only the agent's settings, so the other "
            "components are the defaults. Pass load_from_checkpoint any that were not."
        )
    module = cls(**_accepted(cls, arguments) | dict(overrides))
    if checkpoint[KEY]["agent"] is not None and "agent" not in overrides:
        module.agent = checkpoint[KEY]["agent"]
    return module


def _from_config(cls: type, config: dict[str, Any]) -> dict[str, Any]:
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    names = parser.add_class_arguments(cls, fail_untyped=False)
    try:
        made = parser.instantiate(parser.parse_object({k: config[k] for k in names if k in config}))
    except (jsonargparse.ArgumentError, ValueError) as error:
        raise SettingError(
            f"cannot make the saved components ({first_line(error)}); "
            "pass load_from_checkpoint that one by name"
        ) from error
    return {name: made[name] for name in names if name in config}


def _subclass_arguments(
    cls: type, checkpoint: dict[str, Any], ours: Mapping[str, Any]
) -> dict[str, Any]:
    """What a subclass's own call of ``save_hyperparameters`` has kept, read as Lightning does."""
    saved = checkpoint.get("hyper_parameters", {})
    own = {key: value for key, value in saved.items() if key not in ours and key[0] != "_"}
    whole = checkpoint.get("hparams_name", "kwargs")
    if whole != "kwargs" and whole in inspect.signature(cls).parameters:
        return {whole: own}
    return own


def _accepted(cls: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A ``**kwargs`` takes the arguments of the classes that it passes them on to."""
    names: set[str] = set()
    for each in cls.__mro__:
        if "__init__" in vars(each):
            parameters = inspect.signature(vars(each)["__init__"]).parameters.values()
            names |= {parameter.name for parameter in parameters}
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
                break
    return {name: value for name, value in arguments.items() if name in names}
