"""The components' scalar buffers, which schedules set, and their configured values."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from ppo_lightning.errors import SettingError

LEARNING_RATE = "learning_rate"


class Coefficients:
    """Each is named as its metric would be, such as ``policy_loss/epsilon``."""

    def __init__(self) -> None:
        self.configured: dict[str, float] = {}
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        self._outdated: list[str] = []

    def __getitem__(self, name: str) -> Tensor:
        component, buffer = self._owners[name]
        return component.get_buffer(buffer)

    def follow(self, components: Iterable[tuple[str, nn.Module]]) -> None:
        """Note the values of components that are new."""
        known = self._owners
        self._owners = {
            f"{prefix}/{name}": (component, name)
            for prefix, component in components
            for name, buffer in component.named_buffers(recurse=False)
            if buffer.ndim == 0
        }
        self.configured = {
            name: self.configured[name] if known.get(name) == owner else float(self[name])
            for name, owner in self._owners.items()
        }

    def require_known(self, scheduled: Iterable[str], is_built: bool) -> None:
        """Refuse a schedule that has nothing to set."""
        allowed = [LEARNING_RATE, *self.configured]
        for name in scheduled:
            may_come = "/" in name and not is_built  # from a subclass's constructor, or a build
            if name not in allowed and not may_come:
                raise SettingError(f"schedules names '{name}'; it can name {allowed}")

    def compare(self, saved: Mapping[str, Any]) -> None:
        """Note those that a checkpoint has from another setting, or from a schedule."""
        before, scheduled = saved.get("configured", {}), saved.get("scheduled", ())
        self._outdated = [
            name
            for name, value in self.configured.items()
            if before.get(name, value) != value or name in scheduled
        ]

    def reset_outdated(self, keep: Iterable[str] = ()) -> None:
        """Give them their configured values, once the checkpoint's have been loaded over those."""
        for name in self.configured.keys() & set(self._outdated) - set(keep):
            self[name].fill_(self.configured[name])
            self._outdated.remove(name)
