"""Loading a snapshot into new environments: as data, or by unpickling if it is trusted."""

import functools
import io
import json
import os
import pickle
import types
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.making import Env
from ppo_lightning.rollouts.snapshots import contents, released, secrets, sticky
from ppo_lightning.rollouts.snapshots.layers import with_copies
from ppo_lightning.rollouts.snapshots.parts import Parts
from ppo_lightning.rollouts.snapshots.pickling import CPU
from ppo_lightning.rollouts.snapshots.restricted.allowed import Allowed, same
from ppo_lightning.rollouts.snapshots.restricted.unpickler import Restricted
from ppo_lightning.rollouts.snapshots.trust import Trusted, needs_trust
from ppo_lightning.runtime import randomness

#: The environments, the generators and the caller's extra; and each part with its contents.
Loaded = tuple[Any, list[tuple[Any, Any]]]


def load(
    snapshot: Any, fresh: Sequence[Env], parts: Parts, device: torch.device = CPU
) -> tuple[list[Env], Any]:
    """The saved environments, made of the parts of ``fresh``. Only a trusted one runs code."""
    if not (isinstance(snapshot, bytes) or (isinstance(snapshot, dict) and "stream" in snapshot)):
        raise CannotSnapshot("the checkpoint was saved by another back end")
    try:
        if parts.allowed is None:  # or one snapshot could widen what the next may do
            parts.allowed = Allowed(with_copies(fresh), parts)
            parts.own_secrets = parts.secrets_now(fresh)
        if isinstance(snapshot, bytes):
            envs, generators, extra = released.load(snapshot, fresh, parts.allowed)
        else:
            parts.arguments.require(json.loads(snapshot.get("arguments", "{}")))
            (envs, generators, extra), saved = _read(snapshot, parts)
            # The innermost first, since a __setstate__ may read what it is given.
            for part, held in reversed(saved):
                contents.kind_or_fixed(part).write(part, held)
            actions = _notes(snapshot).get("sticky", ())
            for env, action in zip(with_copies(envs), actions, strict=False):
                sticky.write(env, action)
        randomness.restore_global_state(generators, device)
    except CannotSnapshot:
        raise
    except Exception as error:
        raise CannotSnapshot(parts.secrets.hide(first_line(error))) from error
    return envs, extra


def _notes(snapshot: dict[str, Any]) -> dict[str, Any]:
    return dict(json.loads(snapshot.get("notes", "{}")))


def _read(snapshot: dict[str, Any], parts: Parts) -> Loaded:
    stream = zlib.decompress(snapshot["stream"])
    ids = Ids(snapshot, parts)
    return _unpickled(stream, ids) if ids.is_trusted else _as_data(stream, ids)


class Ids:
    """What a stream's persistent ids stand for."""

    def __init__(self, snapshot: dict[str, Any], parts: Parts) -> None:
        self.parts = parts
        self.is_trusted = isinstance(snapshot["stream"], Trusted)
        self.secret_names = _notes(snapshot).get("secrets", [])
        self.large = functools.cache(lambda digest: zlib.decompress(snapshot["large"][digest]))
        self.secret = functools.cache(self._secret)
        #: The parts so far, by their numbers.
        self.found: dict[int, Any] = {}
        #: Their ids, and whether each was made blank.
        self.is_blank: dict[int, bool] = {}

    def data(self, pid: Any) -> Any:
        """Large bytes, or a string with this process's own secrets in it. All else is as it is."""
        if isinstance(pid, str):
            return self.large(pid)
        if not isinstance(pid, list):
            return pid
        empty, found = pid[0][:0], [self.secret(number) for number in pid[1::2]]
        if pid == [empty, pid[1], empty] and found[0] is None:
            return None  # the new environment has yet to fetch it
        pieces = pid.copy()
        for place, secret in zip(range(1, len(pid), 2), found, strict=True):
            if secret is None:
                raise _missing(self.secret_names[pid[place]])
            pieces[place] = os.fsencode(secret) if empty == b"" else secret
        return empty.join(pieces)

    def _secret(self, number: int) -> str | None:
        names, own = self.secret_names[number], self.parts.own_secrets.by_name
        present = sorted((name for name in names if name in own), key=lambda name: not own[name])
        if not present:
            raise _missing(names)
        name, value = present[0], own[present[0]]
        if value and not (self.is_trusted or self._is_theirs(name, value)):
            raise needs_trust(f"hands the environments the secret {secrets.shown(names)!r}")
        return value

    def _is_theirs(self, name: str, value: str) -> bool:
        """A file could otherwise put any secret of this process into a simulator's requests."""
        if not name.startswith((secrets.VARIABLE, "globals/")):
            return True
        allowed, text = self.parts.allowed, value.encode(errors="replace")
        is_named = secrets.shown([name]) in allowed.named.words
        return is_named or any(text in each for each in allowed.texts)

    def part(self, pid: Any, make_blank: Callable[[Any], Any]) -> Any:
        number, names, form, blank = pid
        own = [self.parts.by_name[name] for name in names if name in self.parts.by_name]
        fitting = [
            part for part in own if contents.form(part) == form and id(part) not in self.is_blank
        ]
        if not (fitting or blank):
            raise CannotSnapshot(
                f"the new environments have no {form[0]!s:.80} as {names[-1]!r:.200}; make them "
                "as they were"
            )
        part = self.found[number] = fitting[0] if fitting else make_blank(blank)
        self.is_blank[id(part)] = not fitting
        return part


def _missing(names: list[str]) -> CannotSnapshot:
    return CannotSnapshot(
        f"the secret {secrets.shown(names)!r} is in no checkpoint, and the new environments do "
        "not have it; give it to them as they are made"
    )


def _entries(unpickler: Any) -> Loaded:
    return unpickler.load(), list(iter(unpickler.load, None))


def _unpickled(stream: bytes, ids: Ids) -> Loaded:
    class Full(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Any:
            if isinstance(pid, tuple):
                return ids.part(pid, lambda blank: blank[0](*blank[1:]))
            return ids.found[pid] if isinstance(pid, int) else ids.data(pid)

    return _entries(Full(io.BytesIO(stream)))


def _as_data(stream: bytes, ids: Ids) -> Loaded:
    """Nothing is written until the whole stream is known to be data."""
    allowed = ids.parts.allowed

    class AsData(Restricted):
        def persistent_load(self, pid: Any) -> Any:
            if not isinstance(pid, int | tuple):
                return ids.data(pid)
            if isinstance(pid, int):
                part = ids.found[pid]
            else:
                part = ids.part(pid, lambda blank: self.call(blank[0], blank[1:]))
            if ids.is_blank[id(part)]:
                return part
            self.existing[id(part)] = part
            return self.offer(part) if _is_code(part) else part

    def read(unpickler: Restricted) -> Loaded:
        loaded, entries = _entries(unpickler)
        saved = {id(part): held for part, held in entries}
        parts = [part for part in ids.found.values() if not _is_code(part)]
        return loaded, [(part, saved[id(part)]) for part in parts]

    loaded, entries = AsData(stream, allowed).run(read)
    writes = []
    for part, saved in entries:
        if ids.is_blank[id(part)] or allowed.may_write(part):
            writes.append((part, saved))
        else:
            _require_as_it_is(part, saved, allowed, ids.parts.names[id(part)][0])
    return loaded, writes


def _is_code(part: Any) -> bool:
    return isinstance(part, type | types.FunctionType)


def _require_as_it_is(part: Any, saved: Any, allowed: Allowed, name: str) -> None:
    """The environments may be given an object of the program's, if they could be given a copy."""
    kind = contents.kind_or_fixed(part)
    is_unknown = kind is contents.INSTANCE and not allowed.may_make(type(part))
    if (is_unknown or kind is contents.FIXED) and not allowed.may_have(part):
        raise needs_trust(f"hands the environments {name}")
    if not (part == set(saved) if type(part) is set else same(kind.read(part), saved)):
        raise needs_trust(f"writes into {name}")
