"""Contract checks to run on your own components, in a test or a script.

Each raises ``ContractError`` with what is wrong, and leaves the component as it was.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages import GAE, AdvantageEstimator
from ppo_lightning.agents import ActorCritic, Agent
from ppo_lightning.algorithms.estimating import add_next_images
from ppo_lightning.batch import as_samples, require_keys, valid_rows
from ppo_lightning.errors import ContractError, SimulatorError
from ppo_lightning.objectives.base import Objective, reduce_terms
from ppo_lightning.rollouts.backends.tensor import Functional
from ppo_lightning.rollouts.backends.tensor_making import spaces_of
from ppo_lightning.rollouts.base import Rollouts
from ppo_lightning.rollouts.fused import FusedCollector
from ppo_lightning.rollouts.tensor_env import TensorEnv
from ppo_lightning.runtime import randomness
from ppo_lightning.spaces.tensors import each, nest_actions
from ppo_lightning.tracing import Mode, Program
from ppo_lightning.transforms import Transform
from ppo_lightning.transforms.base import shape_after

SCORED = ("log_prob", "entropy", "value", "log_ratio", "kl")
SAMPLES = 1024


def example_batch(num_envs: int = 3, steps: int = 8, seed: int = 0) -> TensorDict:
    """A random ``[num_envs, steps]`` batch with every per-step key, and both kinds of ending."""
    generator = torch.Generator().manual_seed(seed)
    keys = [
        "reward",
        "old_value",
        "next_value",
        "old_log_prob",
        "advantage",
        "value_target",
        *SCORED,
    ]
    batch = TensorDict(
        {key: torch.randn(num_envs, steps, generator=generator) for key in keys}, [num_envs, steps]
    )
    ending = torch.randint(6, (num_envs, steps), generator=generator)
    batch["terminated"], batch["done"] = ending == 0, ending <= 1
    batch["is_init"] = batch["done"].roll(1, 1).index_fill(1, torch.tensor(0), True)
    batch["next_value"] = torch.where(
        batch["done"], batch["next_value"], batch["old_value"].roll(-1, 1)
    )
    batch["log_ratio"] = batch["log_ratio"] / 4
    batch["log_prob"] = batch["old_log_prob"] + batch["log_ratio"]
    batch["kl"] = batch["log_ratio"].expm1() - batch["log_ratio"]
    batch["valid"] = torch.ones_like(batch["done"])
    return batch


def check_objective(objective: Objective, batch: TensorDict | None = None) -> None:
    """Its terms have the right shapes, its loss has a gradient, and invalid steps do not count.

    Give a ``batch`` if it reads keys that ``example_batch`` lacks.
    """
    name, batch = type(objective).__name__, example_batch() if batch is None else batch.clone()
    batch["valid"] = torch.arange(batch.numel()).reshape(batch.batch_size) % 3 > 0

    def loss(given: TensorDict) -> Tensor:
        with _naming_missing_keys(name, "a batch that has it"):
            return reduce_terms(copy.deepcopy(objective), given)["loss"]

    scored = batch.apply(lambda x: x.detach().requires_grad_(x.is_floating_point()))
    value = loss(scored)
    _require(bool(value.isfinite()), f"{name}'s loss is not finite")
    _require(value.requires_grad, f"{name}'s loss has no gradient")
    if getattr(objective, "average_over", "tokens") == "tokens":  # other means need whole rows
        flattened = loss(batch.reshape(-1))
        _require(_close(flattened, value), f"{name}'s loss changes when the batch is flattened")
    for key in ("advantage", "value_target", *SCORED):
        batch[key] = torch.where(batch["valid"], batch[key], batch[key] + 1)
    _require(
        _close(loss(batch), value),
        f"{name}'s loss depends on invalid steps; a scalar loss must read 'valid'",
    )


def check_estimator(estimator: AdvantageEstimator, extra: Mapping[str, Any] | None = None) -> None:
    """It writes both keys, and nothing leaks from after a termination or from another episode.

    ``extra`` holds any keys that it reads and ``example_batch`` lacks, of batch size ``[4, 16]``.
    """
    name, keys = type(estimator).__name__, ["advantage", "value_target"]
    wants_ratio = getattr(estimator, "needs_log_ratio", False)
    unread = [key for key in SCORED if key != "log_ratio" or not wants_ratio]
    batch = example_batch(4, 16).exclude(*keys, *unread).update(extra or {})
    batch["done"][:, 7] = True

    def estimate(given: TensorDict) -> TensorDict:
        with _naming_missing_keys(name, "extra={KEY: a [4, 16] tensor}"):
            result = copy.deepcopy(estimator)(given.clone())
        require_keys(f"{name}.forward", result, keys, given.batch_size)
        return result

    def same(first: TensorDict, second: TensorDict) -> bool:
        return all(_close(first[key], second[key]) for key in keys)

    expected = estimate(batch)
    _require(all(expected[key].isfinite().all() for key in keys), f"{name} gives NaN or infinity")
    changed = batch.clone()
    changed["next_value"][batch["terminated"]] = torch.nan
    _require(
        same(estimate(changed), expected),
        f"{name} reads next_value on terminated steps; select with torch.where",
    )
    changed = batch.clone()
    changed["reward"][:, 8:] += 10
    _require(
        same(estimate(changed)[:, :8], expected[:, :8]),
        f"{name} carries rewards back across 'done'",
    )
    changed["valid"][:, 8:] = False
    _require(not estimate(changed)["valid"][:, 8:].any(), f"{name} makes invalid steps valid")


def check_transform(
    transform: Transform, data: Rollouts | None = None, agent: Agent | None = None
) -> None:
    """It returns the batch with finite rewards, and any ``loss`` reaches all of its weights.

    Give ``data`` if it reads observations or signals. It then gets one real rollout, of ``agent``
    or else of a default one.
    """
    name, transform = type(transform).__name__, copy.deepcopy(transform)
    batch = example_batch().exclude("advantage", "value_target", *SCORED)
    agent = ActorCritic() if agent is None else copy.deepcopy(agent)
    if data is not None:
        batch = _annotated_rollout(agent, data)
        add_next_images(data.spaces, batch)
        transform.bind_to("transform", agent)
    if transform.overrides_hook("build") and (data or getattr(transform, "needs_spaces", True)):
        _require(data is not None, f"{name} builds from the spaces; pass data")
        transform.build(data.spaces)  # type: ignore[union-attr]
    transform.before_training(0)
    per_step = [key for key, values in batch.items() if values.shape == batch.batch_size]
    with _naming_missing_keys(name, "data that has it"), torch.no_grad():
        result = transform(batch.clone(), 0.99)
    require_keys(f"{name}.forward", result, per_step, shape_after(transform, batch.shape))
    _require(bool(result["reward"].isfinite().all()), f"{name} gives rewards that are not finite")
    if transform.has_loss:
        if data is not None:
            with torch.no_grad():
                result = GAE()(result)
                transform.before_update(result)
        minibatch = result.reshape(-1) if data is None else agent(result.reshape(-1))
        loss = reduce_terms(transform, minibatch)["loss"]
        _require(loss.requires_grad, f"{name}'s loss has no gradient")
        loss.backward()
        idle = [k for k, p in transform.named_parameters() if p.requires_grad and p.grad is None]
        _require(not idle, f"{name}'s loss does not reach {idle}; freeze what is not to train")


def _annotated_rollout(agent: Agent, data: Rollouts) -> TensorDict:
    agent.build_for(data.spaces, critic=True)
    agent.eval()
    try:
        rollout = next(iter(data.start(agent, seed=0)))
    finally:
        data.stop()
    with torch.no_grad():
        batch = agent.annotate(rollout)
    keys = ["old_log_prob", "old_value", "next_value"]
    require_keys(f"{type(agent).__name__}.annotate", batch, keys, rollout.batch_size)
    return batch


def check_agent(agent: Agent, data: Rollouts) -> None:
    """A newly made agent scores what it did with ratio 1 and KL 0, and samples what it scores."""
    name, agent = type(agent).__name__, copy.deepcopy(agent)
    batch = _annotated_rollout(agent, data)
    scored = agent(as_samples(batch, agent.sequence_length or data.rollout_steps))
    for key, expected in (("log_ratio", 0), ("kl", 0), ("value", scored["old_value"])):
        error = float((scored[key].detach() - expected).abs().max())
        _require(
            error < 1e-3,
            f"{name} scores differently from how it acts: '{key}' is off by {error:.2g}",
        )
    _require(scored["log_prob"].requires_grad, f"{name}'s log_prob has no gradient")
    scored["log_prob"].sum().backward()
    leaks = any(p.grad is not None and p.grad.any() for p in agent.critic_parameters())
    _require(not leaks, f"{name}'s log_prob depends on parameters that it lists as the critic's")
    _check_samples(agent, data)


@torch.no_grad()
def _check_samples(agent: Agent, data: Rollouts) -> None:
    """Over samples from a distribution, the mean of ``-log_prob`` is its entropy."""
    length, wanted = agent.sequence_length or data.rollout_steps, 1
    if agent.sequence_length is not None:  # a language model's one rollout is long enough
        generator, wanted = torch.Generator().manual_seed(0), SAMPLES
        for weight in agent.actor_parameters():  # near uniform, any sample would pass
            weight.add_(0.1 * torch.randn(weight.shape, generator=generator).to(weight.device))
    gaps = torch.zeros(0)
    try:
        for rollout in islice(data.start(agent, seed=0), SAMPLES):
            scored = agent(as_samples(agent.annotate(rollout), length))
            gap = valid_rows(scored["log_prob"] + scored["entropy"], scored)
            gaps = torch.cat([gaps, gap.cpu()])
            if len(gaps) >= wanted:
                break
    finally:
        data.stop()
    mean, error = float(gaps.mean()), float(gaps.std(correction=0)) / len(gaps) ** 0.5
    _require(
        abs(mean) < 6 * error + 0.02 or len(gaps) < SAMPLES / 10,
        f"{type(agent).__name__} does not sample from the distribution that it scores, or gives "
        f"another's entropy: the mean of log_prob + entropy is {mean:.2g}, and should be 0",
    )


@torch.no_grad()
def check_tensor_env(env: TensorEnv, num_envs: int = 5, compile: bool = False) -> None:
    """What it gives fits its spaces, its methods are pure, and no row depends on another.

    With ``compile``, which takes half a minute, it also compiles and gives the same rollout.
    """
    name, spaces, agent = type(env).__name__, spaces_of(env), ActorCritic()

    def collector(mode: Mode | None = None) -> FusedCollector:
        envs = Functional(copy.deepcopy(env), spaces, num_envs)
        made = FusedCollector(envs, agent, 16, mode=mode)
        made.set_seed(0)
        return made

    with randomness.undisturbed():
        agent.build_for(spaces, critic=False)
        agent.eval().to(env.device)
        try:
            plain, again = collector(), collector()
            expected, repeated = plain.rollout(), again.rollout()
        except SimulatorError as error:
            raise ContractError(str(error)) from error
        _require(
            bool((expected == repeated).all()),
            f"{name} differs between runs with one seed; draw random numbers from torch alone",
        )
        _check_step(plain)
        if compile:
            compiled = collector("compiled")
            result, program = compiled.rollout(), cast(Program, compiled.program)
            _require(not program.obstacle, f"{name} does not compile: {program.obstacle}")
            _require(_alike(result, expected), f"{name} gives another rollout when compiled")


def _check_step(collector: FusedCollector) -> None:
    envs, env, name = collector.envs, collector.envs.env, collector.envs.name
    decision = collector.agent.act(
        envs.observation, envs.mask, collector.state, collector.generator
    )
    inputs = envs.now["state"], nest_actions(envs.spaces, decision.action)

    def step(given: Any) -> Any:
        with randomness.drawing_from(torch.Generator(env.device).manual_seed(0)):
            return env.step(*given)

    given, weights = each(torch.clone, inputs), copy.deepcopy(env.state_dict())
    result = each(torch.clone, step(given))
    _require(_alike(given, inputs), f"{name}.step changes its arguments; make new tensors")
    _require(
        _alike(env.state_dict(), weights) and _alike(step(given), result),
        f"{name}.step changes the environment; keep whatever changes in the state",
    )
    # Every row but the first takes the last row's place.
    mixed = each(lambda rows: torch.cat([rows[:1], rows[-1:].expand_as(rows[1:])]), inputs)
    first = [each(lambda rows: rows[0], outcome) for outcome in (step(mixed), result)]
    _require(_alike(*first), f"{name}.step lets one row depend on the others")


@contextmanager
def _naming_missing_keys(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        missing = str(error.args[0]).partition(" in TensorDict")[0]
        raise ContractError(
            f"{name} reads more than the check gives ({missing}); pass {remedy}"
        ) from error


def _alike(first: Any, second: Any) -> bool:
    found: list[bool] = []
    each(lambda a, b: found.append(torch.allclose(a.float(), b.float(), atol=1e-4)), first, second)
    return all(found)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, atol=1e-5)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ContractError(message)
