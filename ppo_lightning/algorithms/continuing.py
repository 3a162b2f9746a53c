"""Comparing a run that resumes with the saved one: each change takes effect, or is refused."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private, shards
from ppo_lightning.runtime.recorded import Recorded
from ppo_lightning.storage.recipes import recipe_or_none
from ppo_lightning.storage.state import arguments
from ppo_lightning.storage.state.attributes import Attributes, has_started

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

#: These change nothing about the steps that both runs take.
NEUTRAL = {"worker_timeout", "info_keys", "eval_prompts"}
NEUTRAL |= {"optimizer"}  # compared once it is made
NEUTRAL |= {"ray.address", "ray.resources", "ray.max_restarts"}
#: Nor do these change the environments, and the collector knows what to do about them.
SIZES = {"total_steps", "num_envs", "rollout_steps", "backend", "num_workers"}
#: Of a component with weights, these are read at each use. Any other may have shaped the weights.
READ_AT_EACH_USE = {"freeze_normalizer", "responses_per_pass", "gradient_checkpointing", "model"}
READ_AT_EACH_USE |= {"source", "teacher", "weight", "gamma", "limit", "rate", "reaction"}
READ_AT_EACH_USE |= {"epochs", "minibatch_size", "accumulation", "max_grad_norm", "compile"}


def attributes_of(module: "OnPolicy", data: Any = None) -> Attributes:
    """Of every component of a run, each under a name that the same script gives it again."""
    components = dict(module.named_modules(prefix="model"))
    for name, schedule in module.schedules.items():
        components[f"model.schedules.{name}"] = schedule
    trainer = private.attached_trainer(module)
    optimizers = enumerate(trainer.optimizers) if trainer else ()
    others = {f"optimizer.{number}": optimizer for number, optimizer in optimizers}
    if data is not None:
        components |= data.components()
    return Attributes(components, others | {"trainer": trainer})


def note_new_components(module: "OnPolicy") -> None:
    """Their state is what changes from here on."""
    if not all(map(has_started, [*private.modules_in(module), *module.schedules.values()])):
        attributes_of(module)


def record(module: "OnPolicy") -> dict[str, Any]:
    held = attributes_of(module, module.data)
    recorded = (name for name, each in held.components.items() if isinstance(type(each), Recorded))
    return {
        "arguments": {name: held.arguments(name) for name in recorded},
        "sources": module.source_digests(module.data),
        "hooked": hooked(module),
    }


def hooked(module: nn.Module) -> list[str]:
    """The layers and weights that have a hook, which no checkpoint can hold."""
    named = ((name, each) for name, each in module.named_modules() if not shards.is_unit(each))
    layers = (name for name, each in named if name and private.has_own_hooks(each))
    weights = (name for name, each in module.named_parameters() if private.has_gradient_hooks(each))
    return [*layers, *weights]


def changes(module: "OnPolicy", saved: Mapping[str, Any]) -> list[str]:
    """The names of the settings that differ. It refuses one that the saved state would overrule."""
    if "arguments" in saved:
        found = _changes_of_arguments(module, saved)
    else:
        found = _changes_of_data(saved["data"], recipe_or_none(module.data))
    # Only a schedule knows how long the run is.
    return [name for name in found if name != "data.total_steps" or module.schedules]


def _changes_of_arguments(module: "OnPolicy", saved: Mapping[str, Any]) -> list[str]:
    components, found = attributes_of(module, module.data).components, []
    for name in sorted(components.keys() & saved["arguments"].keys()):
        component = components[name]
        now = arguments.digests_of(component)
        for argument in arguments.differing(now, saved["arguments"][name]):
            if component is not module and _may_be_overruled(component, argument):
                raise SettingError(
                    f"{name}.{argument} differs from the checkpoint's, and cannot change on a "
                    f"resume; {arguments.REMEDY}"
                )
            if NEUTRAL.isdisjoint([argument, f"{name}.{argument}"]):
                found.append(f"{name}.{argument}")
    return found


def changed_sources(module: "OnPolicy", saved: Mapping[str, Any]) -> list[str]:
    before, now = saved["sources"], module.source_digests(module.data)
    return [name for name, digest in now.items() if before.get(name, digest) != digest]


def _may_be_overruled(component: Any, argument: str) -> bool:
    if not isinstance(component, nn.Module) or argument in READ_AT_EACH_USE:
        return False
    coefficients = {name for name, each in component.named_buffers(recurse=False) if each.ndim == 0}
    has_weights = bool(list(component.parameters())) or any(b.ndim for b in component.buffers())
    return has_weights and argument not in coefficients


def _changes_of_data(saved: Any, now: Any) -> list[str]:
    """A checkpoint with no digests has the data module's arguments, if they were plain data."""
    if saved is None or now is None:
        return []
    before, after = (arguments.digests_by_name(each["init_args"]) for each in (saved, now))
    return [f"data.{name}" for name in arguments.differing(after, [before]) if name not in NEUTRAL]


def changes_environments(name: str) -> bool:
    """Whether saved episodes would bring back the old setting with them."""
    return name.startswith("data.") and name.removeprefix("data.") not in SIZES


def require_same_shapes(module: "OnPolicy", weights: Mapping[str, Any]) -> None:
    own = {name: getattr(each, "shape", None) for name, each in module.state_dict().items()}
    saved = {name: getattr(each, "shape", None) for name, each in weights.items()}
    _refuse_weights(module, [name for name in own if saved.get(name, own[name]) != own[name]])


def require_same_names(module: "OnPolicy", left_over: Any) -> None:
    """After loading, when each component has taken what earlier releases kept under other names."""
    if module._run_state.awaits_weights:
        module._run_state.awaits_weights = False
        _refuse_weights(module, [*left_over.missing_keys, *left_over.unexpected_keys])


def _refuse_weights(module: "OnPolicy", unfit: list[str]) -> None:
    """In place of torch's error, which lists tensors and no remedy."""
    if unfit and module.strict_loading:
        raise SettingError(
            f"the model's components are not those of the checkpoint, as in {unfit[:3]}; "
            "give it the same components, or start a new run from these weights with warm_start"
        )
