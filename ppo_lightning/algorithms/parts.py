"""The parts that an algorithm's slots hold between them, and making those that build late."""

import functools
import inspect
from typing import Any, NamedTuple

from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.agents import Agent
from ppo_lightning.algorithms.coefficients import named_transforms
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.objectives import Objective
from ppo_lightning.runtime import processes
from ppo_lightning.schedules import Schedule
from ppo_lightning.streams import Constraint, Stream

#: Those that are written after the streams have taken their places.
BATCH_KEYS = {"advantage", "value_target", "value_error", "log_prob", "log_ratio", "kl"}
BATCH_KEYS |= {"features", "critic_features", "distribution", "valid"}


class Connected(NamedTuple):
    streams: dict[str, Stream]
    #: Whether any part asks for these, which cost too much to give unasked.
    needs_next_observations: bool
    needs_log_ratio: bool


class TransformLoss(Objective):
    """A transform's ``loss``, as one more objective."""

    def __init__(self, transform: Any) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.transform.loss(batch)


class HeldStream(Objective):
    """A stream that is inside a ``TransformLoss``. Compiled code must meet each layer only once."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        vars(self)["stream"] = stream

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        return vars(self)["stream"](batch)


def streams(module: Any) -> dict[str, Stream]:
    """Those that transforms bring, unless the module has one of that name, and the module's."""
    found: dict[str, Stream] = {}
    for transform in module.transforms:
        for name, stream in getattr(transform, "own_streams", {}).items():
            if name in found:
                raise SettingError(f"two transforms write the stream '{name}'; keep one")
            found[name] = stream
    return found | dict(module.streams.items())


def transforms(module: Any) -> list[Any]:
    """The module's, and then each stream's."""
    inner = (part for stream in streams(module).values() for part in stream.transforms)
    return [*module.transforms, *inner]


def by_prefix(module: Any, own: dict[str, Stream]) -> list[tuple[str, Any]]:
    """Each part that may have coefficients, with the prefix of their names."""
    inner = [
        (f"{name}/value_loss", each.value_loss) for name, each in own.items() if each.value_loss
    ]
    named = module.objectives | named_transforms(module.transforms)
    return [*named.items(), *own.items(), *inner]


def adaptive(module: Any) -> list[Any]:
    """All that may have an ``adapt``."""
    own = streams(module).values()
    inner = (stream.value_loss for stream in own if stream.value_loss is not None)
    schedules = (each for each in module.schedules.values() if hasattr(each, "adapt"))
    return [*module.objectives.values(), *transforms(module), *own, *inner, *schedules]


def schedule_states(module: Any) -> dict[str, dict[str, float]]:
    unchanging = (None, Schedule.adapt)
    return {
        name: {key: float(value) for key, value in schedule.state.items()}
        for name, schedule in module.schedules.items()
        if getattr(type(schedule), "adapt", None) not in unchanging
    }


def stream_losses(module: Any) -> dict[str, Objective]:
    valued: dict[str, Any] = {k: v for k, v in streams(module).items() if v.value_loss is not None}
    return {f"{name}/value_loss": each._as_objective for name, each in valued.items()}


def transform_losses(module: Any) -> dict[str, Objective]:
    named = named_transforms(module.transforms)
    return {name: each._as_objective for name, each in named.items() if _defines(each, "loss")}


def connect(module: Any) -> Connected:
    """Parts may be replaced at any time, so this runs before each rollout."""
    own = streams(module)
    named = named_transforms(module.transforms)
    for name, stream in own.items():
        if name in module.extra_objectives or hasattr(named.get(name), "weight"):
            raise SettingError(
                f"a stream cannot be named '{name}', which prefixes other metrics; rename it"
            )
        if name in BATCH_KEYS:
            raise SettingError(
                f"a stream cannot be named '{name}', which is a key of the batch; rename it"
            )
        if isinstance(stream, Constraint) and f"{name}/weight" in module.schedules:
            raise SettingError(
                f"schedules names '{name}/weight', which that constraint sets itself; "
                "leave that schedule out"
            )
        if sum(other is stream for other in own.values()) > 1:
            raise SettingError(f"the stream '{name}' has a second name; make one for each")
        if any(_defines(part, "loss") for part in stream.transforms):
            raise SettingError(f"a transform of '{name}' has a loss; put it in model.transforms")
        stream.name = name
        if "_as_objective" not in vars(stream):
            held = any(
                _defines(each, "loss") and stream in each.modules() for each in named.values()
            )
            vars(stream)["_as_objective"] = HeldStream(stream) if held else stream
    for name, transform in named.items():
        if _defines(transform, "loss"):
            if name in module.objectives:
                raise SettingError(
                    f"an objective and a transform are both named '{name}'; rename the objective"
                )
            # Not as attributes of a module, which would save their weights twice.
            vars(transform)["agent"] = module.agent
            if "_as_objective" not in vars(transform):
                vars(transform)["_as_objective"] = TransformLoss(transform)
    if module.spaces is not None:
        _build(module)
    estimators = [module.estimator, *(stream.estimator for stream in own.values())]
    readers = [*estimators, *module.objectives.values(), *transforms(module)]
    if isinstance(module.agent, Agent):
        module.agent.serve([module, *readers])
    return Connected(
        own,
        any(getattr(part, "needs_next_observations", False) for part in readers),
        any(getattr(part, "needs_log_ratio", False) for part in estimators),
    )


def _build(module: Any) -> None:
    for transform in transforms(module):
        built_for = getattr(transform, "_built_for", None)
        if _defines(transform, "build") and built_for != str(module.spaces):
            transform.build(module.spaces)
            transform._built_for = str(module.spaces)
            _place(transform, module)
    for name, stream in streams(module).items():
        if stream.value_head is None:
            continue
        size = getattr(module.agent, "critic_feature_count", None)
        if size is None:
            raise SettingError(
                f"the stream '{name}' reads its value from the critic's features, and this "
                f"{type(module.agent).__name__} has none; use an ActorCritic with a value_loss"
            )
        if getattr(stream, "_built_for", None) != size:
            stream.value_head.build(size)
            stream._built_for = size
            _place(stream, module)


def _place(part: nn.Module, module: Any) -> None:
    """One that is built in mid-run has missed Lightning's move, and DDP's first broadcast."""
    part.to(module.device)
    if processes.count() > 1:
        weights = {name: value.cpu() for name, value in part.state_dict().items()}
        part.load_state_dict(processes.gather(weights)[0])


def begin(module: Any, begun: list[Any]) -> None:
    """Call ``before_training`` of each transform that this fit has not had yet."""
    for transform in transforms(module):
        if transform not in begun and hasattr(transform, "before_training"):
            begun.append(transform)
            transform.before_training(module.env_steps)


def connect_if_any(module: Any, *_: Any) -> None:
    """A new transform or stream has no weights until it is built."""
    if module.transforms or module.streams:
        connect(module)


def warn_of_untrained(module: Any) -> None:
    trained = set(module.optimized()[0].parameters())
    for transform in module.transforms:
        idle = [p for p in transform.parameters() if p.requires_grad and p not in trained]
        if idle:
            warn(
                f"{type(transform).__name__} has weights and no loss, so only weight decay can "
                "move them. Write loss(minibatch), or freeze them with requires_grad_(False)."
            )


def _defines(part: Any, method: str) -> bool:
    return _takes_one_argument(getattr(type(part), method, None))


@functools.cache
def _takes_one_argument(method: Any) -> bool:
    """A transform of the first release may have a helper of its own under the same name."""
    try:
        inspect.signature(method).bind("self", "argument")
    except TypeError:
        return False
    return True
