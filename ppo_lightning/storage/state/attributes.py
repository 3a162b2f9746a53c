"""A component's state is what has changed in its plain attributes since it was built."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private
from ppo_lightning.storage.state import arguments, trees
from ppo_lightning.storage.state.kinds import CannotRestore
from ppo_lightning.storage.state.owners import START, assigned, is_users, of_class, set_by_libraries


class Start(NamedTuple):
    """A component as it was built."""

    arguments: dict[str, str]
    #: The shapes of its buffers, and the names of its layers.
    layout: dict[str, Any]
    attributes: trees.Node | None = None


class Attributes:
    """Saves and restores the state of some components. It notes how each new one starts.

    Args:
        components: By name, such as ``model.transforms.0`` and ``data.reward``.
        others: Further objects that attributes may refer to, such as the Trainer.
    """

    def __init__(
        self, components: Mapping[str, Any], others: Mapping[str, Any] | None = None
    ) -> None:
        self.components = components
        self.others = others or {}
        for name, component in components.items():
            if not has_started(component):
                start = Start(arguments.digests_of(component), _layout(component))
                vars(component)[START] = start
                if is_users(type(component)):
                    vars(component)[START] = start._replace(attributes=self._read(name)[0])

    @classmethod
    def of_agent(cls, agent: nn.Module) -> Self:
        return cls(dict(agent.named_modules(prefix="model.agent")))

    def arguments(self, name: str) -> list[dict[str, str]]:
        """Digests of a component's arguments: as it was built, and as it has them now."""
        component = self.components[name]
        return [_start_of(component).arguments, arguments.digests_of(component)]

    def capture(self) -> dict[str, Any]:
        return {
            name: self._capture(name, component, start)
            for name, component in self.components.items()
            if (start := _start_of(component).attributes) is not None
        }

    def restore(self, saved: Mapping[str, Any], device: torch.device) -> list[str]:
        """Put back what can be, and describe what cannot."""
        flaws = []
        for name, component in self.components.items():
            if name in saved and saved[name]["class"] == type(component).__name__:
                for path, reason in self._restore(name, saved[name], device).items():
                    place = ".".join(map(str, [type(component).__name__, *path]))
                    flaws.append(f"{place} {reason}")
        return flaws

    def changeable(self) -> list[str]:
        """The attributes that training may change, by what they hold or by who assigns them."""
        found = []
        for name, component in self.components.items():
            if _start_of(component).attributes is not None:
                held = self._read(name)[0].inner.items()
                keys = {key for key, node in held if node.kind not in trees.IMMUTABLE}
                keys -= of_class(type(component)).keys()  # mostly constants, such as metadata
                registered = _registered(component).keys()
                for base in filter(is_users, type(component).__mro__):
                    keys |= assigned(base, but=("__init__", "build")) - registered
                found += [f"{type(component).__name__}.{key}" for key in sorted(keys)]
        return found

    def _capture(self, name: str, component: Any, start: trees.Node) -> dict[str, Any]:
        now = self._read(name)[0].inner
        return {
            "class": type(component).__name__,
            "arguments": self.arguments(name),
            "attributes": {key: trees.store(now[key], start.inner.get(key)) for key in now},
            "gone": [key for key in start.inner if key not in now],
            "registered": list(_late(component)),
            "buffers": private.persistence_of_buffers(component),
        }

    def _restore(
        self, name: str, saved: Mapping[str, Any], device: torch.device
    ) -> dict[trees.Path, str]:
        component, (now, known) = self.components[name], self._read(name)
        changed = arguments.differing(arguments.digests_of(component), saved["arguments"])
        changed = [each for each in changed if each in _own_arguments(type(component))]
        _require_same_start(component, saved["attributes"], changed)
        writer = trees.Writer(now, known, device, same_arguments=not changed)
        for key, stored in saved["attributes"].items():
            if key in changed:  # the new argument takes effect
                continue
            try:
                value = writer.write(stored, now.inner.get(key), (key,))
            except CannotRestore as reason:
                writer.flaws[key,] = str(reason)
                continue
            if key not in saved["registered"]:
                vars(component)[key] = value
            elif key in saved["buffers"]:
                vars(component).pop(key, None)
                component.register_buffer(key, value, persistent=saved["buffers"][key])
            else:
                setattr(component, key, value)
        for key in saved["gone"]:
            vars(component).pop(key, None)
        return writer.flaws

    def _read(self, name: str) -> tuple[trees.Node, dict[str, Any]]:
        """A component's attributes, and all that they may refer to."""
        component = self.components[name]
        cls: type = type(component)
        theirs, late = set_by_libraries(cls), _late(component)
        held = of_class(cls) | vars(component) | late
        own = {key: value for key, value in held.items() if key not in theirs}
        inside = tuple(f"{name}.{key}." for key in late.keys() - theirs)
        known = {key: each for key, each in self._known.items() if not f"{key}.".startswith(inside)}
        return trees.read(own, known), known

    @functools.cached_property
    def _known(self) -> dict[str, Any]:
        registered = {
            f"{name}.{key}": value
            for name, component in self.components.items()
            for key, value in _registered(component).items()
        }
        return {**self.others, **self.components, **registered}


def _start_of(component: Any) -> Start:
    """It lies in the component, so that a copy of that has it too."""
    start: Start = vars(component)[START]
    return start


def has_started(component: Any) -> bool:
    return START in vars(component)


def forget_start(component: Any) -> None:
    """It is being built again."""
    vars(component).pop(START, None)


def _require_same_start(component: Any, stored: Mapping[str, Any], changed: list[str]) -> None:
    attributes = _start_of(component).attributes
    assert attributes is not None
    started = attributes.inner
    for key in (stored.keys() & started.keys()) - set(changed) if changed else ():
        if stored[key].get("start") not in (None, started[key].digest):
            raise SettingError(
                f"{type(component).__name__}'s {' and '.join(changed)} cannot change on a resume, "
                f"since self.{key} started from that and has moved on; {arguments.REMEDY}"
            )


def _late(component: Any) -> dict[str, Any]:
    """What it has registered with torch, and the state dict of a new one would not take."""
    layout, persistent = _start_of(component).layout, private.persistence_of_buffers(component)
    now = _layout(component)
    return {
        key: value
        for key, value in _registered(component).items()
        if key not in layout or layout[key] != now[key] or not persistent.get(key, True)
    }


def _layout(component: Any) -> dict[str, Any]:
    registered = _registered(component).items()
    return {key: each.shape if isinstance(each, Tensor) else None for key, each in registered}


def _registered(component: Any) -> dict[str, Any]:
    if not isinstance(component, nn.Module):
        return {}
    tensors = [*component.named_parameters(recurse=False), *component.named_buffers(recurse=False)]
    return dict([*component.named_children(), *tensors])


def _own_arguments(cls: type) -> set[str]:
    """Those that the user's constructors name, and so may have put into an attribute."""
    constructors = [vars(base).get("__init__") for base in cls.__mro__ if is_users(base)]
    return {name for each in constructors if each for name in inspect.signature(each).parameters}
