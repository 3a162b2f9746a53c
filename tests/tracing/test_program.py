"""A program gives what its function would, or runs it as it is."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from ppo_lightning.tracing import Program

MODES = pytest.mark.parametrize("mode", ["traced", "compiled"])
pytestmark = pytest.mark.usefixtures("traced_only")


@MODES
def test_nests_of_any_size_go_in_and_out(mode):
    def function(batch, pair, power):
        batch["sum"] = batch["a"] + batch["inner", "b"] * pair[0]
        return {"batch": batch, "others": (pair[1] ** power, None, "text")}

    program = Program(function, mode, "test")
    for rows, power in [(2, 2), (3, 2), (2, 3), (2, 2)]:
        batch = TensorDict({"a": torch.rand(rows), "inner": {"b": torch.rand(rows)}}, [rows])
        pair = torch.rand(2, 1).unbind()
        result, expected = program(batch.copy(), pair, power), function(batch, pair, power)
        assert_close(result["batch"].to_dict(), expected["batch"].to_dict())
        assert_close(result["others"][0], pair[1] ** power)
        assert result["others"][1:] == (None, "text") and program.obstacle is None


@MODES
def test_each_call_writes_once_into_what_it_finds_and_into_its_views(mode):
    counts = torch.zeros(4)
    tail = counts[2:]

    def count(step):
        tail.add_(step)
        return counts.sum()

    totals = Program(count, mode, "test").each((), torch.tensor([[1.0], [2.0], [3.0]]).split(1))
    assert torch.stack(list(totals)).tolist() == [2, 6, 12] and counts.tolist() == [0, 0, 6, 6]


@MODES
def test_no_two_results_share_memory_even_if_they_are_constant(mode):
    program = Program(lambda: (torch.zeros(2), torch.tensor([1.0]).add_(1)), mode, "test")
    for _ in range(3):
        zeros, two = program()
        assert zeros.tolist() == [0, 0] and two.tolist() == [2]
        zeros += 5
        two += 5


@MODES
@pytest.mark.parametrize("second", [torch.rand, torch.randn])
def test_it_draws_the_numbers_that_the_function_would(mode, second):
    def draw():
        return torch.rand(3, 7), second(40), torch.rand(2)

    program, drawn = Program(draw, mode, "test"), []
    for each in (draw, program):
        torch.manual_seed(0)
        drawn.append([each(), each(), torch.rand(1)])
    assert_close(*drawn, rtol=0, atol=0)


@MODES
@given(
    rows=st.sampled_from([1, 7, 64, 2048]),
    widths=st.lists(st.sampled_from([1, 3, 20, 64, 80]), min_size=2, max_size=4),
    bias=st.booleans(),
)
def test_rewritten_layers_give_the_same_values_and_gradients(mode, rows, widths, bias):
    pairs = itertools.pairwise(widths)
    network = nn.Sequential(*(e for pair in pairs for e in (nn.Linear(*pair, bias), nn.Tanh())))

    def slopes(values):
        outputs = network(values)
        return outputs, torch.autograd.grad(outputs.square().mean(), [*network.parameters()])

    program, values = Program(slopes, mode, "test"), torch.randn(rows, widths[0])
    assert_close(program(values), slopes(values), rtol=1e-4, atol=1e-5)
    assert (program.mode, program.obstacle) == (mode, None)


@MODES
@pytest.mark.parametrize("widths", [(64, 64, 64), (64, 128, 48)])
def test_so_do_products_that_are_large_enough_for_onednn(mode, widths, monkeypatch):
    monkeypatch.setattr("ppo_lightning.runtime.onednn.LARGE_PRODUCT", 1)
    monkeypatch.setattr("ppo_lightning.runtime.onednn.mkl_leaves_avx512_unused", lambda: True)
    inner = test_rewritten_layers_give_the_same_values_and_gradients.hypothesis.inner_test
    inner(mode, 64, widths, bias=True)


@pytest.mark.parametrize("is_amd", [False, True])
def test_on_amd_a_long_tanh_joins_even_a_thin_product(is_amd, monkeypatch):
    monkeypatch.setattr("ppo_lightning.runtime.onednn.mkl_leaves_avx512_unused", lambda: is_amd)
    network, values = nn.Sequential(nn.Linear(3, 64), nn.Tanh()), torch.randn(512, 3)
    program = Program(network, "traced", "test")
    with torch.no_grad():
        assert_close(program(values), network(values))
        with torch.profiler.profile() as profile:
            program(values)
    is_joined = any("linear_pointwise" in event.name for event in profile.events())
    assert is_joined == (is_amd and torch.backends.mkldnn.is_available())


def test_it_keeps_the_precision_of_each_call():
    layer = nn.Linear(4, 2)
    program, values = Program(layer, "traced", "test"), torch.randn(5, 4)
    for is_mixed in (True, False, True):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=is_mixed):
            assert_close(program(values), layer(values), rtol=0, atol=0)
        layer.weight.data *= 2


def test_checks_of_constants_and_of_distributions_are_no_obstacle(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def score(values):
        if torch.tensor(2.0) < torch.ones(()):
            raise ValueError
        if not torch.compiler.is_compiling() and values.isnan().any():
            raise ValueError
        return torch.distributions.Normal(values, 1).log_prob(values + 2)

    program = Program(score, "traced", "test")
    assert_close(program(torch.randn(3)), torch.full([3], -2.9189385))  # -2 - ln(2 pi) / 2
    assert program.obstacle is None and not torch.compiler.is_compiling()
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0, -1)


class Counter:
    calls = 0

    def __call__(self, values):
        self.calls += 1
        return values * self.calls


def appending():
    seen = []
    return lambda values: seen.append(values) or values * len(seen)


def counting():
    numbers = iter(range(1, 9))
    return lambda values: values * next(numbers)


def drawing():
    generator = torch.Generator().manual_seed(0)
    return lambda values: values * torch.rand(2, generator=generator)


def numpys_generator():
    generator = np.random.default_rng(0)
    return lambda values: values * generator.random()


UNTRACEABLE = {
    "a branch": lambda: lambda values: values if values.sum() > 3 else -values,
    "an overwritten constant": lambda: lambda v: v * torch.ones(()).copy_(v[0]).item(),
    "a drawn number": lambda: lambda v: v * (torch.rand(()) < 2).item(),
    "a list": lambda: lambda values: values * values.tolist()[0],
    "NumPy": lambda: lambda values: torch.from_numpy(np.sqrt(values.numpy())),
    "a new tensor": lambda: lambda values: torch.tensor([values[1], values[0]]),
    "a mask": lambda: lambda values: values[values > 1].sum(),
    "nonzero": lambda: lambda values: (values > 1).nonzero().sum(),
    "its input": lambda: lambda values: values.mul_(2),
    "an attribute": Counter,
    "a list that grows": appending,
    "an iterator": counting,
    "its own generator": drawing,
    "NumPy's generator": numpys_generator,
    "NumPy's global one": lambda: lambda values: values * np.random.rand(),
    "Python's": lambda: lambda values: values * random.random(),
    "the clock": lambda: lambda values: values * (time.time() > 0),
    "print": lambda: lambda values: print("seen") or values,
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_no_graph_can_do_is_done_once_in_each_call(name, capsys):
    def results(function):
        random.seed(0)
        np.random.seed(0)
        return [function(torch.tensor([1.0, 2.0]) * at) for at in (1, 2, 3)], capsys.readouterr()

    told = []
    program = Program(UNTRACEABLE[name](), "traced", "test", lambda *why: told.append(why))
    (values, printed), expected = results(program), results(UNTRACEABLE[name]())
    assert_close(values, expected[0], rtol=0, atol=0)
    assert printed == expected[1] and len(told) == 1
