"""The ``ppo-lightning`` command."""

import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from ppo_lightning.cli.startup import import_command
from ppo_lightning.errors import PPOError, PPOWarning, SettingError
from ppo_lightning.runtime import lifeline
from ppo_lightning.storage import secrets, trust

#: Each command is a function of that name, in this module of the package.
COMMANDS = {
    "check": "checking",
    "fit": "fit",
    "evaluate": "commands",
    "export": "commands",
    "study": "study",
    "tune": "tune",
    "report": "viewing",
    "dashboard": "viewing",
}
USAGE = """\
usage: ppo-lightning COMMAND [--help] ...

  check     test an environment:     ppo-lightning check my_file.MyEnv
  fit       train a policy:          ppo-lightning fit --config cartpole
  evaluate  play a trained policy:   ppo-lightning evaluate RUN --episodes 10
  export    write it for deployment: ppo-lightning export RUN --output policy.onnx
  study     compare variants:        ppo-lightning study studies/lambda --jobs 2
  tune      find good settings:      ppo-lightning tune --config pendulum --minutes 10
  report    write a page or figure:  ppo-lightning report RUN...
  dashboard make a W&B workspace:    ppo-lightning dashboard

Code that lies in a run's own folder is imported only with --trust."""
TRUST = ("--trust", "--trust=true")
# Lightning's advertisements and advice about data loaders and GPUs, none of which applies here.
CHATTER = ("Tip:", "TPU available", "`Trainer.fit` stopped", "Restor")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command. ``PPO_LIGHTNING_DEBUG=1`` shows the traceback behind a short error."""
    command, *rest = list(sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_news)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _brief(warnings.showwarning)
            warnings.filterwarnings("ignore", ".*LeafSpec.*")  # between Lightning and torch
            _run(command, rest)
    except Exception as error:
        if isinstance(error, PPOError) and not os.environ.get("PPO_LIGHTNING_DEBUG"):
            print(f"error: {secrets.hide(str(error))}", file=sys.stderr)
            sys.exit(error.exit_status)
        told = traceback.format_exc()
        if not any(secret in told for secret in secrets.known_values()):
            raise
        print(secrets.hide(told), end="", file=sys.stderr)
        sys.exit(1)


def _run(command: str, args: list[str]) -> None:
    if command not in COMMANDS:
        raise SettingError(f"'{command}' is not a command; use one of {', '.join(COMMANDS)}")
    lifeline.watch()
    name = COMMANDS[command]
    # A console script, unlike python -m, does not look for the user's files here.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    rest = [arg for arg in args if arg not in TRUST]
    # From the start, since a file in a run's folder may have the name of any library.
    with trust.reading_runs(*_paths_in(rest), trust=rest != args):
        module = import_command(f"{__name__}.{name}", needs_lightning=name != "viewing")
        getattr(module, command)(rest)


def _paths_in(args: list[str]) -> Iterator[str]:
    """The values that may name a run: all but those of a part's settings, as in --data.x=."""
    for before, arg in pairwise(["", *args]):
        flag, value = arg.partition("=")[::2] if arg.startswith("-") else (before, arg)
        if value and not re.fullmatch(r"--\w+\.[^=]*", flag):
            yield value


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage()[:24] for words in CHATTER)


def _brief(show: Any) -> Any:
    def show_briefly(message: Any, category: type[Warning], *rest: Any) -> None:
        if issubclass(category, PPOWarning):
            print(f"warning: {secrets.hide(str(message))}", file=sys.stderr)
        else:
            show(message, category, *rest)

    return show_briefly
