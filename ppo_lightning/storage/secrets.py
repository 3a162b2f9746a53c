"""Keeping secrets out of the files that people share.

What is stored in a secret's place is a reference to an environment variable, ``${env:NAME}``: the
one that it was taken from, or else one that is named after the setting.
"""

import functools
import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from ppo_lightning.errors import SettingError

REFERENCE = re.compile(r"\$\{env:(\w+)\}")
HIDDEN = "<secret>"
#: A shorter secret would match other words of a message.
SHORTEST_TO_HIDE = 6

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"\b(pass ?(word|wd|phrase)s?|authorization|(secret|credential)s?$|(api|access|auth) ?tokens?"
    # Most keys index a dict, so a key is a secret only after one of these.
    r"|(api|access|auth|licen[cs]e|private|secret|ssh|signing|encryption|subscription|account"
    r"|openai|anthropic|wandb|aws|azure|hf) ?keys?)\b"
)
#: ``api_key_file`` says something about a secret, and is none.
_ABOUT = re.compile(r" (file|path|dir|env|var|variable|name|header|url|id|length|size|type)$")
#: A token is a secret, unless one of these makes it a piece of text or of a game.
_OF_TEXT = re.compile(
    r"\b(bos|eos|eot|eod|pad|padding|unk|unknown|sep|separator|cls|mask|begin|start|stop|end|open"
    r"|close|special|think|thinking|answer|response|prompt|image|video|audio|tool|newline|blank"
    r"|empty|first|last|next|target|goal|player|action|max|min|num|per|yes|no|positive|negative)\b"
)
#: ``name=value`` and ``name: value``, as in a flag, a line of YAML or a dict's ``repr``.
_NAMED_VALUE = re.compile(
    r"""(?<![\w.-])([\w.-]+(?==)|[\w-]+)(['"]?[=:] ?)(?=("[^"]*"?|'[^']*'?|[^\s,{}\[\]]+))"""
)
_URL = re.compile(r"[\w+]+://\S+$")
_PARAMETER = re.compile(r"[?&;]([\w.-]+)=[^&;]")
_URL_WITH_PASSWORD = re.compile(r"[\w+]+://[^\s/:@]*:[^\s/@]+@")
#: The steps of a path that a config and a checkpoint do not have in common.
_WRAPPING = ("init_args", "items", "model", "data", "agent")

Place = tuple[Any, ...]
#: The reference for each setting's name and value that this process has taken from a variable.
_references: dict[tuple[Any, str], str] = {}
#: The secrets that it has left out of a record.
_literals: set[str] = set()


class MissingSecret(SettingError):
    """A setting refers to an environment variable that is not set."""


def is_secret_name(name: object) -> bool:
    return isinstance(name, str) and _names_a_secret(name)


@functools.lru_cache(4096)
def _names_a_secret(name: str) -> bool:
    words = " ".join(_WORDS.findall(name)).lower()
    if _SECRET.search(words):
        return not _ABOUT.search(words)
    return words.rpartition(" ")[2] == "token" and not _OF_TEXT.search(words)


def is_secret_address(text: str) -> bool:
    """Whether it is a URL with a password, or with a secret among its parameters."""
    names = _PARAMETER.findall(text) if _URL.match(text) else ()
    return bool(_URL_WITH_PASSWORD.match(text)) or any(map(is_secret_name, names))


def is_reference(value: object) -> bool:
    return isinstance(value, str) and bool(REFERENCE.search(value))


def without_secrets(settings: Any) -> Any:
    """A copy of plain data that is safe to store."""
    return _mapped(settings, _stored)


def for_loggers(hparams: Mapping[str, Any]) -> dict[str, Any]:
    """A logger spells out a namespace or a dataclass too, so one with a secret becomes a dict."""
    opened = {name: {name: _opened(value)} for name, value in hparams.items()}
    return {
        name: without_secrets(opened[name])[name] if left_out(opened[name]) else value
        for name, value in hparams.items()
    }


def with_secrets(settings: Any) -> Any:
    """A copy in which each reference is its variable's value."""
    return _mapped(settings, _taken)


def left_out(settings: Any) -> dict[str, str]:
    """What is stored in place of each secret, by the name of its setting."""
    stored = _leaves(without_secrets(settings))
    return {_dotted(place): value for place, value, _ in stored if is_reference(value)}


def announcement(settings: Any) -> str | None:
    """The line that says which secrets were left out, if any were."""
    listed = [f"{name} as {stored}" for name, stored in left_out(settings).items()]
    return f"Secrets are left out of the run's files: {', '.join(listed)}." if listed else None


def variables(settings: Any) -> dict[str, str]:
    """The environment variables with which another process finds the secrets that are left out."""
    found: dict[str, str] = {}
    for place, value, named_so in _leaves(settings):
        if not (named_so and _is_literal(place, value)):
            continue
        if found.setdefault(_variable(place), str(value)) != str(value):
            raise SettingError(
                f"two secrets are both named {_dotted(place[-1:])}; take one of them from an "
                'environment variable, as "${env:NAME}"'
            )
    return found


def notice(settings: Any) -> None:
    """So that ``hide`` knows these secrets, should an error quote one."""
    without_secrets(settings)


def known_values() -> set[str]:
    """The secrets that this process has taken from the environment, or has left out of a record."""
    return _literals | {value for _, value in _references}


def hide(text: str) -> str:
    """For a message or a command line: without known secrets, and without values named like one."""
    for value in sorted(known_values(), key=len, reverse=True):
        if len(value) >= SHORTEST_TO_HIDE:
            text = text.replace(value, HIDDEN)
    for found in reversed(list(_NAMED_VALUE.finditer(text))):
        value = found[3]
        if (
            is_secret_name(found[1].rpartition(".")[2])
            and "$" not in value[:2]
            and HIDDEN not in value
        ):
            text = text[: found.end()] + HIDDEN + text[found.end() + len(value) :]
    return text


@contextmanager
def hidden_from_command_line() -> Iterator[None]:
    """Loggers record ``sys.argv`` as they start."""
    given = sys.argv
    sys.argv = [
        HIDDEN if _is_secret_flag(before) else hide(argument)
        for before, argument in zip(["", *given], given, strict=False)
    ]
    try:
        yield
    finally:
        sys.argv = given


def _is_secret_flag(flag: str) -> bool:
    return flag.startswith("--") and "=" not in flag and is_secret_name(flag.rpartition(".")[2])


def _stored(place: Place, value: Any, named_so: bool) -> Any:
    if isinstance(value, str) and (_name(place), value) in _references:
        return _references[_name(place), value]
    if not (named_so and _is_literal(place, value)):
        return value
    _literals.add(str(value))
    return f"${{env:{_variable(place)}}}"


def _taken(place: Place, value: Any, named_so: bool) -> Any:
    if not is_reference(value):
        return value
    for variable in REFERENCE.findall(value):
        if not os.environ.get(variable):
            raise MissingSecret(
                f"{_dotted(place) or 'a setting'} is a secret, which a run's files leave out. Set "
                f"the environment variable {variable} to it, or give that setting again"
            )
    secret = REFERENCE.sub(lambda found: os.environ[found[1]], value)
    _references[_name(place), secret] = "".join(value)
    return secret


def _is_literal(place: Place, value: Any) -> bool:
    if type(value) is int:  # a password of digits; but a token or a secret may be a game's number
        return bool(re.search("pass|key", str(_name(place)), re.IGNORECASE))
    return isinstance(value, str | bytes) and bool(value) and not is_reference(value)


def _mapped(
    value: Any, change: Callable[[Place, Any, bool], Any], place: Place = (), named_so: bool = False
) -> Any:
    """Change each leaf. All that lies under a secret's name is named so, except a component."""
    if isinstance(value, dict):
        inherited = named_so and "class_path" not in value
        return {
            key: _mapped(item, change, (*place, key), inherited or is_secret_name(key))
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        items = enumerate(value)
        return type(value)(_mapped(item, change, (*place, at), named_so) for at, item in items)
    holds_secret = isinstance(value, str) and is_secret_address(value)
    return change(place, value, named_so or holds_secret)


def _opened(value: Any) -> Any:
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: _opened(item) for key, item in value.items()}
    return [_opened(item) for item in value] if isinstance(value, list | tuple) else value


def _leaves(settings: Any) -> list[tuple[Place, Any, bool]]:
    leaves: list[tuple[Place, Any, bool]] = []
    _mapped(settings, lambda *leaf: leaves.append(leaf))
    return leaves


def _name(place: Place) -> Any:
    return next((step for step in reversed(place) if isinstance(step, str)), None)


def _dotted(place: Place) -> str:
    return ".".join(str(step) for step in place if step not in ("init_args", "items"))


def _variable(place: Place) -> str:
    steps = (str(step) for step in place if step not in _WRAPPING)
    return re.sub(r"[^A-Z0-9]+", "_", "_".join(["PPO", *steps]).upper())
