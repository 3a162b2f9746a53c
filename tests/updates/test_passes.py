"""Values and diagnostics of a whole rollout, as graphs."""

import pytest
import torch
from helpers import collect, fit, small_data, small_ppo
from torch.testing import assert_close

from ppo_lightning import ActorCritic, ValueHead
from ppo_lightning.algorithms import planning
from ppo_lightning.tracing import Program, store
from ppo_lightning.updates import passes

pytestmark = pytest.mark.usefixtures("traced_only")


@pytest.fixture(autouse=True, params=[15, 2048], ids=["in micro-batches", "at once"])
def _micro_batch_size(request, monkeypatch):
    monkeypatch.setattr(passes, "MICRO_BATCH_SIZE", request.param)


def obstacles(traced):
    return {function.__name__: program.obstacle for function, program in traced.programs.items()}


class Scaled(ActorCritic):
    """Reads a Python number, which compiled code holds as a constant."""

    scale = 1.0

    def normalize(self, observation):
        return {name: self.scale * value for name, value in observation.items()}


def test_compiled_passes_train_as_plain_ones_do():
    def rows(compile):
        model = small_ppo(agent=ActorCritic(hidden_sizes=[8]), compile=compile)
        history = fit(model, small_data(rollouts=3))
        return model, [{k: v for k, v in row.items() if "time/" not in k} for row in history]

    (model, compiled), (_, eager) = rows(True), rows(False)
    found = obstacles(model.update.form.passes)
    assert list(found.values()) == [None] * (5 if passes.MICRO_BATCH_SIZE < 16 else 4)
    assert_close(compiled, eager, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(("rollouts", "mode"), [(1, "traced"), (2, "compiled")])
def test_auto_compiles_them_for_a_run_with_many_rollouts(rollouts, mode, monkeypatch):
    monkeypatch.setattr(planning, "ROLLOUTS_THAT_REPAY_COMPILING", 2)
    model = small_ppo(agent=ActorCritic(hidden_sizes=[]))
    fit(model, small_data(rollouts=rollouts))
    assert {each.mode for each in model.update.form.passes.programs.values()} == {mode}


def test_a_column_that_a_pass_does_not_read_makes_no_new_program(monkeypatch):
    def noting(key, *others):
        keys.append(key)
        return build(key, *others)

    keys, build = [], store.compiled
    monkeypatch.setattr(store, "compiled", noting)
    program, reward = Program(lambda batch: 2 * batch["reward"], "compiled", "test"), torch.ones(3)
    for batch in ({"reward": reward}, {"unread": reward + 1, "reward": reward}):
        assert program(batch).tolist() == [2, 2, 2]
    assert len(keys) == 1


def test_a_pass_follows_the_agents_attributes_and_hooks():
    agent, compiled = Scaled(hidden_sizes=[]), passes.TracedPasses("traced")
    batch = collect(small_data(), agent)
    changes = [
        lambda: None,
        lambda: setattr(agent, "scale", 2.0),
        lambda: agent.critic_output.register_forward_hook(lambda *given: -given[2]),
    ]
    for change in changes:
        change()
        with torch.no_grad():
            plain = agent.values(batch)
            with agent.using_passes(compiled):
                assert_close(agent.values(batch), plain)
    assert list(obstacles(compiled).values()) == [None]


class Counting(ValueHead):
    calls = 0

    def before_update(self, targets):
        self.calls += 1


class CountingInABuffer(ValueHead):
    def build(self, features):
        super().build(features)
        self.register_buffer("calls", torch.tensor(0))

    def before_update(self, targets):
        self.calls.add_(1)


@pytest.mark.parametrize(("head", "traces"), [(Counting, False), (CountingInABuffer, True)])
def test_a_value_heads_hook_runs_once_a_rollout_in_a_graph_or_not(head, traces):
    agent = ActorCritic(value_head=head())
    model = small_ppo(agent=agent, update_epochs=3, recompute_advantages=True, compile="traced")
    fit(model, small_data(rollouts=3))
    assert model.agent.critic_output.calls == 3
    assert (obstacles(model.update.form.passes)["advantages"] is None) == traces


def test_a_pass_that_does_not_trace_runs_as_it_is():
    agent, compiled = ActorCritic(), passes.TracedPasses("traced")
    batch = collect(small_data(), agent)

    def branching(agent, steps):
        return steps["reward"] * (2 if steps["reward"].sum() > 0 else 3)

    assert_close(compiled.run(branching, agent, batch, 100), 2 * batch["reward"])
    assert "reads a tensor's values" in obstacles(compiled)["branching"]
