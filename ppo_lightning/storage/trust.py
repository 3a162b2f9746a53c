"""A run's folder may be a download, so the code in it runs only if the user trusts it."""

import os
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ppo_lightning.errors import PPOError
from ppo_lightning.storage import names

REMEDY = "If you trust the run, pass --trust, or trust=True in Python"
#: These make no environment and score no text, and have functions that run or unpickle anything.
GENERAL_PURPOSE = tuple(
    f"{name}."
    for name in """torch numpy scipy pandas cloudpickle joblib yaml ruamel jinja2 jsonargparse
    lightning pytorch_lightning wandb psutil pip setuptools ppo_lightning.cli ppo_lightning.storage
    ppo_lightning.studies ppo_lightning.workflows ppo_lightning.agents.loading""".split()  # noqa: SIM905
)
#: For each ``reading_runs`` that is under way and has a run to read, whether the user trusts it.
_reading: list[bool] = []


class Untrusted(PPOError):
    """A stored run would run code that the user has not asked for.

    It is no ``SettingError``, so that nothing which falls back on a default passes over it.
    """

    exit_status = 2


@contextmanager
def reading_runs(*paths: Any, trust: bool = False) -> Iterator[None]:
    """Nothing is imported from the runs of these checkpoints, configs or folders.

    With ``trust`` anything is, also from other runs that are read meanwhile, such as an opponent.
    """
    named = (path for path in paths if isinstance(path, str | os.PathLike))
    folders = {folder for path in named if (folder := _stored_folder(Path(path)))}
    trust = trust or is_trusted()
    with ExitStack() as undo:
        if trust or folders:
            _reading.append(trust)
            undo.callback(_reading.pop)
        for folder in () if trust else folders:
            undo.enter_context(_closed(folder))
        yield


def is_trusted() -> bool:
    return any(_reading)


def require_fit_to_call(function: Any, path: str) -> None:
    """A stored setting gives both the name and the arguments, as for ``subprocess.run``."""
    if not _reading or is_trusted():
        return
    module = f"{getattr(function, '__module__', None) or path}."
    is_general = module.startswith(GENERAL_PURPOSE) and not isinstance(function, type)
    if is_general or module.partition(".")[0] in sys.stdlib_module_names:
        raise Untrusted(
            f"the run's settings would call {path}, which a run has no use for. {REMEDY}"
        )


def _stored_folder(path: Path) -> Path | None:
    """The study's folder, the run's, or else the checkpoint's. A project's own config has none."""
    try:
        path = path.expanduser()
        folder = (path.absolute().parent if path.is_file() else path).resolve()
        if path.is_file() and folder.name == names.CHECKPOINTS:
            folder = folder.parent
        elif not _is_stored(path, folder):
            return None
    except (OSError, ValueError, RuntimeError):  # too long for a path, say
        return None
    return next(filter(_holds_many_runs, folder.parents), folder)


def _holds_many_runs(folder: Path) -> bool:
    return (folder / names.STUDY).is_file() or (folder / names.TUNING).is_file()


def _is_stored(path: Path, folder: Path) -> bool:
    if path.name == names.BEST_CONFIG:
        return (folder / names.TUNING).is_file()
    if path.is_file() and path.name not in (names.CONFIG, names.JOB_SETTINGS):
        return path.suffix == ".ckpt"
    saved = (f"{names.CHECKPOINTS}/{name}" for name in (names.LAST, names.BEST))
    is_run = any((folder / sign).is_file() for sign in (*saved, names.METRICS))
    return is_run or _holds_many_runs(folder)


@contextmanager
def _closed(folder: Path) -> Iterator[None]:
    guard = ImportGuard(folder)
    inside = [(at, entry) for at, entry in enumerate(sys.path) if guard.covers(entry)]
    variables = {name: os.environ.get(name) for name in ("PYTHONSAFEPATH", "PYTHONPATH")}
    if inside:  # Child processes have no guard, so their search path must not lead here.
        guard.hidden = [entry for _, entry in inside]
        sys.path[:] = [entry for entry in sys.path if entry not in guard.hidden]
        others = (variables["PYTHONPATH"] or "").split(os.pathsep)
        os.environ["PYTHONPATH"] = os.pathsep.join(p for p in others if not guard.covers(p))
        os.environ["PYTHONSAFEPATH"] = "1"
    sys.meta_path.insert(0, guard)
    try:
        yield
    finally:
        sys.meta_path.remove(guard)
        for at, entry in inside:
            sys.path.insert(at, entry)
        for name, value in variables.items() if inside else ():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


class ImportGuard:
    """Refuses a module that lies in the folder, whether a setting or a library asks for it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        #: The entries of ``sys.path`` that lie in the folder.
        self.hidden: list[str] = []
        installed = (sys.prefix, sys.base_prefix, site.getuserbase(), Path(__file__).parents[1])
        self.installed = [Path(place).resolve() for place in installed]
        self.installed = [place for place in self.installed if folder in place.parents]

    def covers(self, directory: str | Path) -> bool:
        place = Path(directory).resolve()
        is_installed = any(map(place.is_relative_to, self.installed))
        return place.is_relative_to(self.folder) and not is_installed

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        spec = PathFinder.find_spec(name, [*self.hidden, *sys.path] if path is None else path)
        if spec is None:
            return
        # A package with no __init__.py has no file of its own.
        for place in [spec.origin] if spec.origin else spec.submodule_search_locations or ():
            if self.covers(Path(place).parent):
                raise Untrusted(
                    f"importing '{name}' would run {place}, which lies in the run's own folder. "
                    f"{REMEDY}"
                )
