import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ppo_lightning.runtime.products import rewrite_linear_layers


def rewritten(network, few_products=0):
    """The network, and a list that gets the number of linear layers left in its graph."""
    left = []

    def backend(module, _):
        rewrite_linear_layers(module, few_products)
        left.append(sum(node.target is nn.functional.linear for node in module.graph.nodes))
        return module.forward

    return torch.compile(lambda values: network(values), backend=backend, fullgraph=True), left


@pytest.mark.parametrize("lead", [(5,), (3, 2)])
@pytest.mark.parametrize("few_products", [0, 10_000])
def test_rewritten_layers_give_the_same_values_and_gradients(lead, few_products):
    network = nn.Sequential(nn.Linear(4, 40, bias=False), nn.Linear(40, 40), nn.Linear(40, 2))
    (fast, left), values = rewritten(network, few_products), torch.randn(*lead, 4)

    def results(function):
        outputs = function(values)
        return outputs, torch.autograd.grad(outputs.square().sum(), network.parameters())

    assert_close(results(fast), results(network))
    assert left == [0]


def test_layers_under_autocast_keep_their_precision():
    fast, left = rewritten(nn.Linear(4, 2))
    with torch.autocast("cpu", torch.bfloat16):
        assert fast(torch.randn(5, 4)).dtype == torch.bfloat16
    assert left == [1]
