"""The products and the tanh that are written out for the compiler, on any processor."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from user_parts import without_compiler

from ppo_lightning.tracing import Program, kernels, store
from ppo_lightning.tracing.options import options_for

FEATURES = dict(torch.cpu.get_capabilities())  # which Inductor reads too


@pytest.fixture(autouse=True)
def _on_amd(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: FEATURES | {"sse4a": True})
    monkeypatch.setattr("ppo_lightning.runtime.onednn.is_faster", lambda _: False)


def compare(rows, widths, bias=True):
    pairs = itertools.pairwise(widths)
    network = nn.Sequential(*(e for pair in pairs for e in (nn.Linear(*pair, bias), nn.Tanh())))
    # As in an update, each weight lies at some offset in one vector.
    weights = [*network.parameters()]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)

    def slopes(values):
        outputs = network(values)
        return outputs, torch.autograd.grad(outputs.square().sum(), weights)

    program, values = Program(slopes, "compiled", "test"), torch.randn(rows, widths[0])
    assert_close(program(values), slopes(values), rtol=1e-4, atol=1e-4)
    assert (program.mode, program.obstacle) == ("compiled", None)


@given(
    rows=st.sampled_from([64, 129, 130, 256]),
    widths=st.lists(st.sampled_from([1, 6, 17, 64, 128]), min_size=2, max_size=4),
    bias=st.booleans(),
)
@pytest.mark.usefixtures("traced_only")
def test_tiled_layers_give_the_same_values_and_gradients(rows, widths, bias):
    compare(rows, widths, bias)


def test_so_they_do_as_compiled_code():
    compare(130, [17, 64, 64])


@pytest.mark.parametrize(
    ("is_amd", "layers", "to_mkl"), [(True, 2, 0), (True, 7, 20), (False, 2, 5)]
)
def test_many_products_and_those_on_intel_are_left_to_mkl(is_amd, layers, to_mkl, monkeypatch):
    def counting(key, graph, inputs, name):
        left.extend(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))
        return without_compiler(key, graph, inputs, name)

    left = []
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: FEATURES | {"sse4a": is_amd})
    monkeypatch.setattr(store, "compiled", counting)
    compare(128, [64] * (layers + 1))
    assert len(left) == to_mkl


@pytest.mark.parametrize("shape", [[4096], [4097], [3, 5000], [40_000]])
@pytest.mark.usefixtures("traced_only")
def test_a_norm_that_is_summed_in_parts_counts_each_number_once(shape):
    def norms(values):
        return values.norm(), values.norm(1), values.norm(dim=-1)

    program, values = Program(norms, "compiled", "test"), torch.randn(shape)
    assert_close(program(values), norms(values))
    assert (program.mode, program.obstacle) == ("compiled", None)


def test_a_stored_scalar_follows_a_write_through_another_view():
    def scaled(values, number):
        factor = number.square()
        seen = factor.view(())
        before = values * seen
        factor.add_(1)
        return before, values * seen

    program, values = Program(scaled, "compiled", "test"), torch.rand(4096)
    before, after = program(values, torch.tensor([3.0]))
    assert_close((before, after), (9 * values, 10 * values))
    assert (program.mode, program.obstacle) == ("compiled", None)


def test_a_small_programs_results_outlive_its_next_call_whatever_their_strides():
    def parts(values):
        drawn = (values + torch.rand(3, 4)).exp()
        return drawn[:, 1], drawn.T, drawn.sum() > 0, drawn[:0]

    program, found = Program(parts, "compiled", "test"), []
    for function in (program, parts):
        torch.manual_seed(0)
        found.append([function(torch.full([3, 4], value)) for value in (0.0, 1.0)])
    assert_close(*found)
    assert (program.mode, program.obstacle) == ("compiled", None)


@pytest.mark.parametrize(
    ("rows", "is_amd", "is_pooled"), [(64, True, False), (512, True, True), (64, False, True)]
)
def test_a_program_that_cannot_be_on_the_stack_gets_a_pool(rows, is_amd, is_pooled, monkeypatch):
    def noting(key, graph, inputs, name):
        pooled.append(options_for(graph)["memory_planning"])
        return without_compiler(key, graph, inputs, name)

    pooled = []
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: FEATURES | {"sse4a": is_amd})
    monkeypatch.setattr(store, "compiled", noting)
    compare(rows, [4, 64, 64])
    assert pooled == [is_pooled]


def test_tanh_is_within_rounding_at_any_size_and_keeps_a_nan():
    sizes = torch.cat([torch.linspace(0, 12, 100_000), torch.logspace(-30, 38, 997)])
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])[None]
    found = kernels.tanh(values, *values.shape)
    assert_close(found.double(), values.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)
    assert found.nan_to_num().abs().max() <= 1
