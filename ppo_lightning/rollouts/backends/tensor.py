"""A ``TensorEnv``'s collector: acting, stepping, resetting and storing as one function."""

import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting
from ppo_lightning.errors import first_line
from ppo_lightning.rollouts.backends.tensor_making import require_alike, require_rows
from ppo_lightning.rollouts.batched import attributes, values
from ppo_lightning.rollouts.batched.collector import BatchedCollector
from ppo_lightning.rollouts.batched.values import choose, each
from ppo_lightning.rollouts.environments import CannotSnapshot, PartlyRestored, failure
from ppo_lightning.rollouts.tensor_env import State, TensorEnv
from ppo_lightning.runtime import private, randomness
from ppo_lightning.runtime.graph import Graph
from ppo_lightning.runtime.products import FusedGraph, NetworkGraph
from ppo_lightning.runtime.recorded import SCALARS
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.storage.state.attributes import Attributes

log = logging.getLogger(__name__)
# Compiling takes tens of seconds, and saves most of a millisecond on each step.
STEPS_THAT_REPAY_COMPILING = 30_000
# More make a call cheaper for each step, and take longer to compile.
STEPS_PER_CALL = 4
# Up to this many, a step costs more in calls than in arithmetic.
FEW_ENVS = 16
#: Everything that one step hands to the next.
Carry = dict[str, Any]


class TensorCollector(BatchedCollector):
    """Its loop has fixed shapes, works in place, and reads nothing back."""

    def __init__(
        self,
        env: TensorEnv,
        spaces: Spaces,
        agent: Acting,
        num_envs: int,
        steps: int,
        greedy: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__(agent, num_envs, steps, greedy)
        self.env, self.spaces = env.to(self.state.device), spaces
        self.steps_per_call = math.gcd(steps, STEPS_PER_CALL)
        self.graph: Graph | None = None
        if compile:
            rank_zero_info("Compiling the rollout; the first time takes about half a minute.")
            kind = FusedGraph if self.state.is_cpu and num_envs <= FEW_ENVS else NetworkGraph
            self.graph = kind(self.advance, self.state.device, name="rollout")
            # Torch's own generator, so that compiled and eager code draw the same numbers.
            self.graph.options["fallback_random"] = True
        #: A rollout's tensors, ``[B, T, ...]``. The first step shows which there are.
        self.stored: dict[str, Any] = {}
        #: Finds what a user's class has changed since now, beside its buffers.
        self.attributes = Attributes(dict(env.named_modules(prefix="simulator")))
        #: The attributes that ``set_attr`` has reached, which may be a shipped class's.
        self.changed: set[str] = set()

    def transition(self, now: Carry) -> tuple[Carry, dict[str, Any]]:
        """One step of every row: what the next one starts from, and what the batch keeps."""
        rows, seen = self.num_envs, now["seen"]
        generator = None if self.greedy else self.generator
        with randomness.GlobalInstead():
            decision = self.agent.act(seen["entries"], seen.get(MASK), now["memory"], generator)
        action = values.nest_actions(self.spaces, each(torch.clone, decision.action))
        state, reward, terminated, *info = self.env.step(now["state"], action)
        after: Carry = {"state": state, "seen": self.see(state), "memory": decision.state}
        after["elapsed"] = now["elapsed"] + 1
        done = terminated = values.per_row("terminated", terminated, rows, torch.bool)
        if self.env.max_episode_steps is not None:
            done = terminated | (after["elapsed"] >= self.env.max_episode_steps)
        record = {
            **decision.record,
            "observation": values.bare(seen["entries"]),
            "next_observation": values.bare(after["seen"]["entries"]),
            "reward": values.per_row("the reward", reward, rows, torch.float32),
            "terminated": terminated,
            "done": done,
            "is_init": now["elapsed"] == 0,
        }
        if self.signals.names:
            record["info"] = {name: self._signal(name, *info) for name in self.signals.names}
        if MASK in seen:
            record[MASK] = seen[MASK]
        fresh = self.begin()
        require_alike(state, fresh["state"])
        return choose(done, fresh, after), record

    def _signal(self, name: str, info: Mapping[str, Tensor] | None = None) -> Tensor:
        if name not in (info or {}):
            raise ValueError(
                f"signals names '{name}', so step must return a fourth item, a dict with it"
            )
        return values.per_row(f"info['{name}']", info[name], self.num_envs, torch.float32)  # type: ignore[index]

    def begin(self) -> Carry:
        state = self.env.reset(self.num_envs)
        require_rows(state, self.num_envs)
        return {
            "state": state,
            "seen": self.see(state),
            "memory": self.agent.initial_state(self.num_envs),
            "elapsed": torch.zeros(self.num_envs, dtype=torch.long, device=self.env.device),
        }

    def see(self, state: State) -> dict[str, Any]:
        observation, rows = self.env.observe(state), self.num_envs
        seen: dict[str, Any] = {"entries": values.read_observation(self.spaces, observation, rows)}
        if self.spaces.mask_source:
            seen[MASK] = values.read_mask(self.spaces, observation[MASK], rows)
        return seen

    def advance(self, places: Tensor) -> tuple[Tensor]:
        """Take a step for each of these places in the rollout, and return the next places."""
        now, records = self.now, []
        for _ in range(self.steps_per_call):
            now, record = self.transition(now)
            records.append(record)
        taken = values.along_time(records)
        each(
            lambda stored, new: stored.index_copy_(1, places, new.to(stored.dtype)),
            self.stored,
            taken,
        )
        each(lambda held, new: held.copy_(new), self.now, now)
        return (places + self.steps_per_call,)

    @torch.no_grad()
    def restart(self, seed: int) -> None:
        super().restart(seed)
        self.signals.unreported.clear()  # here one that is missing is an error
        try:
            with randomness.drawing_from(self.generator):
                self.now = each(lambda value: value.contiguous().clone(), self.begin())
            with randomness.drawing_from(self._spare_generator()):
                first = self.env.observe(self.now["state"])
            values.check_first(self.spaces, first, first[MASK] if self.spaces.mask_source else None)
            self._rehearse()
        except Exception as error:
            raise failure(f"{type(self.env).__name__} failed at its start", error) from error

    def rollout(self) -> TensorDict:
        self.stored = each(torch.empty_like, self.stored)
        try:
            with randomness.drawing_from(self.generator):
                self._fill()
        except Exception as error:
            raise failure(f"{type(self.env).__name__} failed in step", error) from error
        return self.finish(dict(self.stored))

    def _rehearse(self) -> None:
        """A step that is thrown away shows the batch's shapes, and whether the methods are pure."""
        with randomness.undisturbed(), randomness.drawing_from(self._spare_generator()):
            before = self._outside_state()
            record = self.transition(each(torch.clone, self.now))[1]
            if self._outside_state() != before:
                self._stop_compiling("a step changes an attribute, or draws from outside torch")
        self.stored = each(lambda v: v.new_empty(len(v), self.steps, *v.shape[1:]), record)

    def _outside_state(self) -> tuple[Any, ...]:
        generators = randomness.global_state(torch.device("cpu"))
        numbers = {name: value for name, value in vars(self.env).items() if type(value) in SCALARS}
        return generators["python"], generators["numpy"], numbers

    def _spare_generator(self) -> torch.Generator:
        return torch.Generator(self.state.device)

    def _fill(self) -> None:
        if self.graph is not None:
            self.graph.recheck()
            parts: list[Any] = [self.agent, self.env]
            if any(map(private.has_forward_hooks, parts)):
                self._stop_compiling("a layer has a forward hook")
        places = torch.arange(self.steps_per_call, device=self.state.device)
        for _ in range(self.steps // self.steps_per_call):
            (places,) = self._compiled(places) or self.advance(places)
        if self.graph is not None:
            self.graph.settled = True

    def _compiled(self, places: Tensor) -> Sequence[Tensor] | None:
        if self.graph is None:
            return None
        try:
            return self.graph(self, places)
        except Exception as error:
            log.debug("compiling failed", exc_info=True)
            self._stop_compiling(f"compiling failed ({first_line(error)})")
            return None

    def _stop_compiling(self, reason: str) -> None:
        if self.graph is not None:
            self.graph = None
            rank_zero_info(f"The rollout runs eagerly, since {reason}.")

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return attributes.call(self.env, self.num_envs, name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        attributes.set_attr(self.env, self.num_envs, name, values)
        self.changed.add(name)

    def state_dict(self) -> OrderedDict[str, Any]:
        state = super().state_dict()
        held = {"now": self.now, "totals": self.totals, "buffers": self.env.state_dict()}
        state["tensor_env"] = each(lambda value: value.to("cpu", copy=True), held)
        state["own"], state["attributes"] = self.attributes.capture(), {}
        for name in sorted(self.changed):
            value = getattr(self.env, name)
            if torch.is_tensor(value):
                state["attributes"][name] = value.to("cpu", copy=True)
            elif isinstance(value, int | float | np.number):
                state["attributes"][name] = np.asarray(value).item()
        return state

    def load_state_dict(self, state_dict: OrderedDict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if "tensor_env" not in state_dict:
            raise CannotSnapshot("another back end saved them")
        saved = state_dict["tensor_env"]
        try:
            require_alike(saved["now"], self.now)
            self.env.load_state_dict(saved["buffers"])
        except (ValueError, RuntimeError) as error:
            raise CannotSnapshot("the simulator's state has changed its form") from error
        each(lambda held, new: held.copy_(new), self.now, saved["now"])
        self.totals = saved["totals"].to(self.state.device)
        self.signals.load_state_dict(state_dict.get("signals"))
        for name, value in state_dict["attributes"].items():
            setattr(self.env, name, value.to(self.env.device) if torch.is_tensor(value) else value)
            self.changed.add(name)
        flaws = [f"'{name}' was not saved" for name in state_dict.get("unsaved", ())]
        flaws += self.attributes.restore(state_dict.get("own", {}), self.state.device)
        if flaws:
            raise PartlyRestored("; ".join(flaws))

    def shutdown(
        self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True
    ) -> None:
        """A ``TensorEnv`` holds nothing but tensors."""
