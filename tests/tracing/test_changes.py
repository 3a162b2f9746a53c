"""No graph is ever run stale: within a run, or as the program that an earlier one stored."""

import importlib
import math
import sys
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from user_parts import Returns, without_compiler

from ppo_lightning import Learner
from ppo_lightning.tracing import Program, private, store

SETTINGS = {"factor": 1.0}
FACTOR = 1.0


def helper(values, factor=1.0):
    return values * FACTOR * SETTINGS["factor"] * factor


def scale_by(array, layer, inputs, outputs):
    return outputs * array[0]


def objective():
    """It reads a factor from each place where Python can keep one."""
    enclosed = helper.mark = 1.0

    class Reading(nn.Module):
        of_class = 1.0

        def __init__(self):
            super().__init__()
            self.own, self.listed, self.array = 1.0, [1.0], np.ones(1)
            self.config = SimpleNamespace(inner=SimpleNamespace(factor=1.0))
            self.layer, self.plain = nn.Linear(1, 1), torch.ones(1)
            self.function, self.name, self.named = partial(torch.mul, other=1.0), "named", 1.0
            self.register_buffer("buffer", torch.ones(1))
            self.affine, self.bound = torch.distributions.AffineTransform(0.0, 1.0), np.ones(1)
            self.layer.register_forward_hook(partial(scale_by, self.bound))

        @property
        def derived(self):
            return self.own * (2 if self.training else 1)

        def forward(self, values):
            factor = enclosed * self.of_class * self.derived * self.listed[-1] * self.array[0]
            factor *= self.config.inner.factor * getattr(self, self.name)
            factor = self.affine(factor * helper.mark * getattr(self.config, "new", 1.0))
            return self.function(helper(self.layer(values))) * self.plain * self.buffer * factor

        def enclose(self, value):
            nonlocal enclosed
            enclosed = value

    return Reading()


CHANGES = {
    "an attribute": lambda o, x: setattr(o, "own", x),
    "the class's": lambda o, x: setattr(type(o), "of_class", x),
    "one that hides the class's": lambda o, x: setattr(o, "of_class", x),
    "one that is read by name": lambda o, x: setattr(o, "named", x),
    "a nested one": lambda o, x: setattr(o.config.inner, "factor", x),
    "a list": lambda o, x: o.listed.append(x),
    "an array": lambda o, x: o.array.fill(x),
    "an array in a partial": lambda o, x: o.bound.fill(x),
    "a new one in a namespace": lambda o, x: setattr(o.config, "new", x),
    "a function's": lambda o, x: setattr(helper, "mark", x),
    "one that only torch reads": lambda o, x: setattr(o.affine, "scale", x),
    "a closure": lambda o, x: o.enclose(x),
    "a global": lambda o, x: globals().update(FACTOR=x),
    "a global dict": lambda o, x: SETTINGS.update(factor=x),
    "a function": lambda o, x: setattr(o, "function", lambda values: x * values),
    "a method": lambda o, x: setattr(type(o), "derived", property(lambda _: x)),
    "the mode": lambda o, x: o.train(not o.training),
    "a tensor": lambda o, x: setattr(o, "plain", torch.tensor([x])),
    "a buffer's value": lambda o, x: o.buffer.fill_(x),
    "a buffer": lambda o, x: setattr(o, "buffer", torch.tensor([x])),
    "a weight's data": lambda o, x: setattr(o.layer.weight, "data", torch.tensor([[x]])),
    "a layer": lambda o, x: setattr(o, "layer", nn.Linear(1, 1)),
    "a hook": lambda o, x: o.layer.register_forward_hook(lambda *given: x * given[2]),
}


@torch.no_grad()
def follows(names):
    reading, values = objective(), torch.ones(2, 1)
    program, seen = Program(reading, "traced", "test"), []
    for factor, name in enumerate([None, *names], 2):
        if name:
            CHANGES[name](reading, float(factor))
        seen.append(program(values))
        assert_close(seen[-1], reading(values))
    globals().update(FACTOR=1.0)
    SETTINGS.update(factor=1.0)
    assert program.obstacle is None
    return seen


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_the_next_call(name):
    before, after = follows([name])
    assert not before.allclose(after)


@given(st.lists(st.sampled_from(sorted(CHANGES)), min_size=2, max_size=5))
def test_so_does_any_series_of_them(names):
    assert len(follows(names)) == len(names) + 1


def test_with_no_change_nothing_is_traced_again(monkeypatch):
    program = Program(objective(), "traced", "test")
    first = program(torch.ones(2, 1))
    monkeypatch.setattr("ppo_lightning.tracing.program.Recorder", None)
    assert_close(program(torch.ones(2, 1)), first)


class ClippedInNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        return values.clone()

    @staticmethod
    def backward(context, slope):
        return torch.from_numpy(slope.numpy().clip(-1, 1))


def slope_of(function):
    def slope(values):
        values = values.clone().requires_grad_()
        return torch.autograd.grad(function(values).square().sum(), values)

    return slope


def sampling():
    space = gym.spaces.Dict({"a": gym.spaces.Box(0, 1, [8])}, seed=0)
    return lambda values: values + torch.as_tensor(space.sample()["a"])


def caching():
    drawn = cache(lambda: torch.randn(8))
    return lambda values: values * drawn()


def scripted():
    layer = torch.jit.trace(nn.Linear(8, 1), torch.ones(8))
    return lambda values: layer(values).detach()


#: Each has an effect, or reads a value, that passes no operator.
UNSEEN = {
    "an old constructor": lambda: lambda values: torch.Tensor([values[1]]),
    "a keyword": lambda: lambda values: torch.tensor(data=[values[1]]),
    "a list of indices": lambda: lambda values: values[..., [values.argmax()]],
    "apply_": lambda: lambda values: values.clone().apply_(math.sin),
    "a split": lambda: lambda values: values.tensor_split(values.argmax()[None])[0],
    "a backward pass in NumPy": lambda: slope_of(ClippedInNumpy.apply),
    "draws that are repeated": lambda: slope_of(
        partial(checkpoint, nn.Dropout(), use_reentrant=False)
    ),
    "a space's sample": sampling,
    "a cache": caching,
    "TorchScript": scripted,
    "a result in an object": lambda: lambda values: gym.spaces.GraphInstance(-values, None, None),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", UNSEEN)
def test_what_the_recorder_cannot_see_is_not_frozen(name):
    def results(wrap):
        torch.manual_seed(0)
        function = wrap(UNSEEN[name]())
        return [function(torch.randn(8)) for _ in range(4)]

    assert_close(results(partial(Program, mode="traced", name="test")), results(lambda same: same))


def test_a_copy_that_is_made_in_inference_mode_is_made_each_time():
    weight = torch.ones(2)

    @torch.inference_mode()
    def doubled():
        return 2 * weight.double()

    program = Program(doubled, "traced", "test")
    assert program().tolist() == [2, 2]
    weight.add_(1)
    assert program().tolist() == [4, 4]


def test_one_hot_and_vmap_are_no_obstacle():
    def function(codes):
        return torch.vmap(torch.dot)(nn.functional.one_hot(codes, 3), codes.expand(3, 3))

    program = Program(function, "traced", "test")
    assert [program(torch.tensor(each)).tolist() for each in ([0, 0, 1], [2, 0, 1])] == [
        [0, 0, 0],
        [1, 2, 0],
    ]
    assert program.obstacle is None


@pytest.mark.parametrize("case", ["a reentrant checkpoint", "a tensor that is no parameter"])
def test_a_loss_that_needs_a_real_backward_gets_one(case):
    def trained(compile):
        weight, outside = nn.Parameter(torch.ones(())), torch.ones((), requires_grad=True)
        objective = Returns(
            (lambda _: {"loss": checkpoint(torch.square, weight, use_reentrant=True)})
            if "checkpoint" in case
            else (lambda _: {"loss": weight * outside})
        )
        objective.weight = weight
        batch = TensorDict({"reward": torch.zeros(1, 2)}, [1, 2])
        Learner({"test": objective}, epochs=3, compile=compile).fit(batch)
        return weight, outside.grad

    assert_close(trained("traced"), trained(False))


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The graphs that have been compiled. Their files hold a number, in place of C++."""
    graphs = []

    def build(module, example, options, path):
        path.write_text(str(len(graphs)))
        graphs.append(module.graph)

    def load(path):
        if not path.read_text().isdigit():
            raise RuntimeError("not an archive")
        return without_compiler(None, graphs[int(path.read_text())], None, None)

    monkeypatch.setattr(private, "compiler_cache", lambda: tmp_path)
    monkeypatch.setattr(private, "require_compiler", lambda: None)
    monkeypatch.setattr(private, "build_program", build)
    monkeypatch.setattr(private, "load_program", load)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return graphs


def run_with(helper):
    """A new run of an objective whose own file never changes."""
    Path("edited_helper.py").write_text(f"def shape(values):\n    return {helper}\n")
    Path("edited_loss.py").write_text(
        "from edited_helper import shape\ndef loss(values):\n    return shape(values).sum()\n"
    )
    importlib.invalidate_caches()
    loss = importlib.import_module("edited_loss").loss
    del sys.modules["edited_loss"], sys.modules["edited_helper"]
    return Program(loss, "compiled", "test")(torch.tensor([-1.0, 2.0])).item()


def test_a_later_run_loads_the_program_unless_its_formula_is_edited(built):
    assert (run_with("2.0 * values.abs()"), len(built)) == (6, 1)
    assert (run_with("2.0 * values.abs()"), len(built)) == (6, 1)
    assert (run_with("3.0 * values.abs()"), len(built)) == (9, 1)  # floats are inputs
    assert (run_with("3.0 * values.square()"), len(built)) == (15, 2)
    assert (run_with("values.clamp(max=0.5)"), len(built)) == (-0.5, 3)
    assert (run_with("values.clamp(max=1.5)"), len(built)) == (0.5, 4)


def test_a_damaged_program_or_another_torch_means_compiling_again(built, monkeypatch):
    run_with("values.abs()")
    (stored,) = Path().glob("*/*.pt2")
    stored.write_text("half of it")
    assert (run_with("values.abs()"), len(built)) == (3, 2)
    monkeypatch.setattr(store.torch, "__version__", "9.9")
    assert (run_with("values.abs()"), len(built)) == (3, 3)


def test_a_deleted_attribute_uncovers_that_of_the_class():
    class Scaling:
        factor = 2.0

        def scale(self, values):
            return self.factor * values

    scaling = Scaling()
    scaling.factor = 3.0
    program = Program(scaling.scale, "traced", "test")
    assert program(torch.ones(())) == 3
    del scaling.factor
    assert program(torch.ones(())) == 2 and program.obstacle is None


def test_a_new_global_hides_a_builtin(monkeypatch):
    program = Program(lambda values: abs(-2) * values, "traced", "test")
    assert program(torch.ones(())) == 2
    monkeypatch.setitem(globals(), "abs", float)
    assert program(torch.ones(())) == -2 and program.obstacle is None
