import torch

from ppo_lightning.runtime.graph import Graph


class Owner:
    def __init__(self):
        self.values, self.calls = torch.arange(5.0), 0

    def total(self, indices):
        return (self.values[indices].sum(),)

    def counted(self, indices):
        self.calls += 1
        return (self.values[indices].sum() * self.calls,)


class Uncompiled(Graph):
    """Dynamo still traces and checks; only the minute of C++ is left out."""

    def compile(self, graph, example):
        return graph.forward


def results(graph, owner, groups):
    return [float(graph(owner, torch.tensor(group))[0]) for group in groups]


def test_unchecked_calls_read_their_own_arguments_of_any_size():
    owner = Owner()
    graph = Uncompiled(owner.total, torch.device("cpu"))
    groups = [[0, 1], [2, 3], [4], [1, 4], [3], [2], [3, 4]]
    assert results(graph, owner, groups) == [1, 5, 4, 5, 3, 2, 7]
    owner.values = torch.ones(5)
    graph.recheck()
    assert results(graph, owner, groups) == [2, 2, 1, 2, 1, 1, 2]


def test_a_function_that_changes_python_state_is_checked_on_every_call():
    owner = Owner()
    graph = Uncompiled(owner.counted, torch.device("cpu"))
    assert results(graph, owner, [[2]] * 4) == [2, 4, 6, 8]
