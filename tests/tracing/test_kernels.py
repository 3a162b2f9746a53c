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


@pytest.fixture(autouse=True)
def _with_avx512(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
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
    rows=st.sampled_from([129, 130, 256]),
    widths=st.lists(st.sampled_from([1, 6, 17, 64, 128]), min_size=2, max_size=4),
    bias=st.booleans(),
)
@pytest.mark.usefixtures("traced_only")
def test_tiled_layers_give_the_same_values_and_gradients(rows, widths, bias):
    compare(rows, widths, bias)


def test_so_they_do_as_compiled_code():
    compare(130, [17, 64, 64])


@pytest.mark.parametrize(("layers", "products_left"), [(2, 0), (7, 20)])
def test_a_graph_with_many_products_leaves_them_to_the_library(layers, products_left, monkeypatch):
    def counting(key, graph, inputs, name):
        left.extend(graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default))
        return without_compiler(key, graph, inputs, name)

    left = []
    monkeypatch.setattr(store, "compiled", counting)
    compare(128, [64] * (layers + 1))
    assert len(left) == products_left


def test_tanh_is_within_rounding_at_any_size_and_keeps_a_nan():
    sizes = torch.cat([torch.linspace(0, 12, 100_000), torch.logspace(-30, 38, 997)])
    values = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])[None]
    found = kernels.tanh(values, *values.shape)
    assert_close(found.double(), values.double().tanh(), rtol=5e-7, atol=0, equal_nan=True)
    assert found.nan_to_num().abs().max() <= 1
