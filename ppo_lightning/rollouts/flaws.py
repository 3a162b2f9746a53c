"""What becomes of a flaw in the environments that would spoil a run's numbers or its policy."""

from ppo_lightning.errors import SettingError, warn


class Flaws:
    """Refuses each. Only a run that was stored before such checks goes on, with a warning."""

    def __init__(self, refuse: bool) -> None:
        self.refuse = refuse
        self.told: set[str] = set()

    def report(self, flaw: str) -> None:
        if self.refuse:
            raise SettingError(flaw)
        if flaw not in self.told:
            self.told.add(flaw)
            warn(f"A new run would be refused, since {flaw}.")
