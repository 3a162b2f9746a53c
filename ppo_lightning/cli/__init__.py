"""The ``ppo-lightning`` command."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ppo_lightning.cli.startup import import_command
from ppo_lightning.errors import PPOError, PPOWarning, SettingError
from ppo_lightning.runtime import lifeline

#: Each command is a function of that name, in this module of the package.
COMMANDS = {
    "fit": "fit",
    "evaluate": "commands",
    "export": "commands",
    "study": "study",
    "report": "viewing",
    "dashboard": "viewing",
}
USAGE = """\
usage: ppo-lightning COMMAND [--help] ...

  fit       train a policy:          ppo-lightning fit --config cartpole
  evaluate  play a trained policy:   ppo-lightning evaluate RUN --episodes 10
  export    write it for deployment: ppo-lightning export RUN --output policy.onnx
  study     compare variants:        ppo-lightning study studies/lambda --jobs 2
  report    write a page or figure:  ppo-lightning report RUN...
  dashboard make a W&B workspace:    ppo-lightning dashboard"""
# Lightning's advertisements and advice about data loaders and GPUs, none of which applies here.
CHATTER = ("Tip:", "TPU available", "`Trainer.fit` stopped", "Restor")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. ``PPO_LIGHTNING_DEBUG=1`` shows the traceback behind a short error."""
    command, *rest = list(sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    # A console script, unlike python -m, does not look for the user's files here.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _brief(warnings.showwarning)
            warnings.filterwarnings("ignore", ".*LeafSpec.*")  # between Lightning and torch
            if command not in COMMANDS:
                raise SettingError(
                    f"'{command}' is not a command; use one of {', '.join(COMMANDS)}"
                )
            lifeline.watch()
            name = COMMANDS[command]
            module = import_command(f"{__name__}.{name}", needs_lightning=name != "viewing")
            getattr(module, command)(rest)
    except PPOError as error:
        if os.environ.get("PPO_LIGHTNING_DEBUG"):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage()[:24] for words in CHATTER)


def _brief(show: Any) -> Any:
    def show_briefly(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, PPOWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show(message, category, *rest)

    return show_briefly
