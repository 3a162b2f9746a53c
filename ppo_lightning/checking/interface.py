"""Running the checker that an environment's own library has for its interface."""

import io
import re
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.utils.env_checker import check_env

from ppo_lightning.checking.diagnosis import Finding
from ppo_lightning.checking.naming import Data
from ppo_lightning.errors import first_line
from ppo_lightning.games.rollouts import PettingZooRollouts
from ppo_lightning.rollouts.backends.tensor_making import make_tensor_env
from ppo_lightning.testing import check_tensor_env

GAME_CYCLES = 50
#: Complaints that the experiments have a code for.
CODES = {
    "unseeded": r"non-deterministic|are not equivalent|are not same|differs between runs",
    "outside_space": r"not within the observation space|Out of bounds|outside its space",
}
#: Collectors copy what they are given, read no info unasked, take episodes of one step, and do not
#: mind what reset calls its ``**kwargs``.
HARMLESS = r"share an object|step info are not|truncates after 1 step|not provide a `seed`"


def interface(data: Data) -> Finding | str | None:
    with _checker(data) as (name, run):
        try:
            # Their warnings are advice on style, such as to avoid infinite bounds.
            with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
                run()
        except Exception as error:
            return _complaint(name, error, masked=data.spaces.mask_source is not None)
    return None


@contextmanager
def _checker(data: Data) -> Iterator[tuple[str, Callable[[], None]]]:
    """Batched simulators have none but a ``TensorEnv``'s. Their back ends check as they step."""
    if isinstance(data, PettingZooRollouts) and not data.is_batched:
        from pettingzoo import AECEnv, test

        with closing(data.make_env()) as game:
            run: Any = test.api_test if isinstance(game, AECEnv) else test.parallel_api_test
            yield f"PettingZoo's {run.__name__}", partial(run, game, GAME_CYCLES)
    elif isinstance(data, PettingZooRollouts) or data.backend not in ("sync", "async", "tensor"):
        yield "", lambda: None
    elif data.backend == "tensor":
        simulator = make_tensor_env(data.make_env)
        yield "check_tensor_env", partial(check_tensor_env, simulator, data.num_envs)
    else:
        make = data.make_env
        is_spare, env = bool(make.spare), make()
        try:
            skips = {"skip_render_check": True, "skip_close_check": True}
            yield "Gymnasium's check_env", partial(check_env, env, **skips)
        finally:
            if is_spare:  # the simulator may be one that cannot be opened twice
                make.spare.append(env)
            else:
                env.close()


def _complaint(name: str, error: Exception, masked: bool) -> Finding | str:
    frames = traceback.extract_tb(error.__traceback__)
    last = frames[-1]
    place = f"{Path(last.filename).name}, line {last.lineno}"
    said = first_line(error) if str(error) else f"{last.line} failed"
    text = f"{name} stopped at {place}: {said[:300].rstrip('.')}."
    if re.search(HARMLESS, said):
        return f"{text} That does no harm here."
    if masked and any(frame.name == "step" for frame in frames):
        return f"{text} It may have taken an action that the mask forbids."
    code = next((code for code, words in CODES.items() if re.search(words, said)), "interface")
    if code == "outside_space":
        return Finding(code, f"{text} Give observations the space's dtype, shape and bounds.")
    return Finding(code, f"{text} Mend that, and check again, since it stops at its first fault.")
