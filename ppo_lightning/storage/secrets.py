"""Telling a secret by its name, so that it stays out of the files that people share."""

import re

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "apikey"}
#: Most keys index a dict, so a key is a secret only beside one of these.
_OF_ACCESS = {"api", "access", "auth", "license", "private", "secret"}
#: A token is a secret, unless one of these makes it a piece of text.
_OF_TEXT = {"bos", "eos", "pad", "unk", "sep", "cls", "mask", "start", "stop", "end", "special"}


def is_secret_name(name: object) -> bool:
    words = [word.lower() for word in _WORDS.findall(name)] if isinstance(name, str) else []
    if words[-1:] == ["key"]:
        return not _OF_ACCESS.isdisjoint(words)
    if words[-1:] == ["token"]:
        return _OF_TEXT.isdisjoint(words)
    return not _ALWAYS.isdisjoint(words[-1:])
