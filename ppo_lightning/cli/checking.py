"""``check``: what would keep an agent from learning in an environment."""

import json
import sys

from ppo_lightning.checking import experiments
from ppo_lightning.cli.commands import stdout_to_stderr
from ppo_lightning.cli.parsing import Parser, as_meant
from ppo_lightning.cli.values import as_plain
from ppo_lightning.storage import secrets


def check(args: list[str]) -> None:
    parser = Parser(prog="ppo-lightning check", description=None)
    parser.add_argument("env", type=str, help="What fit takes as --data.env_id, a game's too.")
    parser.add_function_arguments(experiments.check, skip={"env"})
    parser.add_argument("--json", action="store_true", help="Print the findings as JSON.")
    # So that flags can be copied from a fit command.
    args = [
        f"--{arg.removeprefix('--data.')}" if arg.startswith("--data.") else arg for arg in args
    ]
    settings = as_plain(parser.parse_args(as_meant(args)).as_dict())
    as_json = settings.pop("json")
    secrets.notice(settings)
    with stdout_to_stderr():
        diagnosis = experiments.check(**secrets.with_secrets(settings))
    diagnosis.findings = [f._replace(message=secrets.hide(f.message)) for f in diagnosis.findings]
    diagnosis.notes = [secrets.hide(note) for note in diagnosis.notes]
    print(diagnosis, file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps({"findings": [finding._asdict() for finding in diagnosis.findings]}))
    if diagnosis.findings:
        sys.exit(1)
