"""What an agent computes from sets and graphs: in other orders and batches, and enumerated."""

from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
from fleets import ACTED, OBSERVED, ORDER, draw, small_agent
from gymnasium.spaces import GraphInstance
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from ppo_lightning import PPOError, Spaces
from ppo_lightning.spaces.ragged import Cell, Ragged, cells_of, lengths, padded
from ppo_lightning.workflows import policy_inputs

SPACES = Spaces.from_gymnasium(OBSERVED, ACTED, mask_source="info")
SIZES = st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(0, 5), st.integers(0, 3))
RESULTS = ("log_prob", "entropy", "kl", "value")


@cache
def agent_of(seed):
    """Far from uniform, so that errors show."""
    torch.manual_seed(seed)
    agent = small_agent()
    agent.build(SPACES, critic=True)
    for weight in agent.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return agent.eval()


def steps_of(drawn):
    observations, masks = map(list, zip(*drawn, strict=True))
    seen = {entry.name: policy_inputs.rows(entry, observations) for entry in SPACES.observation}
    mask = policy_inputs.masks(SPACES, observations, masks, seen)
    return TensorDict(observation=seen, action_mask=mask, batch_size=[len(drawn)])


@torch.no_grad()
def acted(drawn, generator=None):
    steps, agent = steps_of(drawn), agent_of(0)
    state = agent.initial_state(len(steps))
    decision = agent.act(dict(steps["observation"]), steps["action_mask"], state, generator)
    return steps.update(decision.record)


@torch.no_grad()
def scores(steps):
    return agent_of(1).score(steps.copy()).select(*RESULTS)


@settings(max_examples=8)
@given(SIZES, st.integers(0, 99))
def test_no_result_depends_on_the_rest_of_the_batch_or_on_padding(sizes, seed):
    dice = np.random.default_rng(seed)
    drawn = [draw(dice, 2, 2), draw(dice, *sizes), draw(dice, 130, 9, 20, 5)]
    alone, among = acted(drawn[1:2]), acted(drawn)
    assert (alone["action"] == among["action"][1:2]).all()
    assert_close(scores(among)[1:2], scores(alone))
    fixed = among.copy()
    for key, values in among.items(True, True):
        if isinstance(values, Ragged):
            widths = lengths(values).reshape(-1, lengths(values).shape[-1]).max(0) + 3
            fixed[key] = TensorDict(padded(values, widths.tolist()), [3])
    assert_close(scores(fixed), scores(among))


@settings(max_examples=8)
@given(SIZES, st.integers(0, 99))
def test_reordered_items_give_the_same_choice_and_the_same_numbers(sizes, seed):
    dice = np.random.default_rng(seed)
    seen, mask = draw(dice, *sizes)
    units, sites, edges, notes = map(dice.permutation, sizes)
    graph = seen["sites"]
    links = sites.argsort()[graph.edge_links[edges]]
    other = seen | {
        "units": tuple(seen["units"][at] for at in units),
        "sites": GraphInstance(graph.nodes[sites], graph.edges[edges], links),
        "notes": seen["notes"][notes],
    }
    moved = {"unit": mask["unit"][units], "target": mask["target"][units][:, sites]}
    both = acted([(seen, mask), (other, moved)])
    unit, target = both["action", "unit"], both["action", "target"]
    assert (units[unit[1]], sites[target[1]]) == (unit[0], target[0])
    assert_close(scores(both)[0], scores(both)[1])


def enumerated(seed):
    """Every allowed action of one state, scored by the old policy and by the new."""
    drawn = seen, mask = draw(np.random.default_rng(seed), 3, 4)
    every = product(range(len(seen["units"])), range(len(seen["sites"].nodes)), range(2))
    allowed = [each for each in every if mask["unit"][each[0]] and mask["target"][each[:2]]]
    steps = acted([drawn] * len(allowed))
    steps["action"] = dict(zip(ORDER, torch.tensor(allowed).T, strict=True))
    with torch.no_grad():
        old = agent_of(0).score(steps.copy())
    new = agent_of(1).score(steps.set("old_distribution", old["distribution"]))
    return drawn, allowed, old["log_prob"], new


@pytest.mark.parametrize("seed", range(3))
def test_entropy_and_kl_are_unbiased_with_their_gradients_and_probabilities_add_up(seed):
    _, _, old, new = enumerated(seed)
    log_prob, weights = new["log_prob"], list(agent_of(1).actor_parameters())
    assert_close(torch.stack([old, log_prob]).exp().sum(1), torch.ones(2))
    exact = {"entropy": -log_prob.exp() @ log_prob, "kl": old.exp() @ (old - log_prob)}
    for key, whole in exact.items():
        pair = old.exp() @ new[key], whole
        assert_close(*pair)
        assert_close(*(torch.autograd.grad(each, weights, retain_graph=True) for each in pair))


def test_actions_are_drawn_as_often_as_their_log_probability_says():
    drawn, allowed, old, _ = enumerated(0)
    steps = acted([drawn] * 2000, torch.Generator().manual_seed(0))
    taken = zip(*(steps["action", name].tolist() for name in ORDER), strict=True)
    index = torch.tensor([allowed.index(each) for each in taken])
    assert_close(index.bincount(minlength=len(old)) / 2000, old.exp(), atol=0.03, rtol=0)
    stored = agent_of(0).heads.log_prob(steps["old_distribution"], dict(steps["action"]))
    assert_close(stored, old[index])


def test_a_later_entry_knows_the_earlier_choices():
    _, allowed, _, new = enumerated(0)
    amount = agent_of(1).heads.parts(new["distribution"])[agent_of(1).heads.names.index("amount")]
    assert amount[::2, 0].sort().values.diff().min() > 1e-4 and len(allowed) > 6
    assert_close(amount[::2], amount[1::2])


def test_the_statistics_are_over_the_valid_steps_items():
    dice, agent = np.random.default_rng(0), small_agent()
    drawn = [draw(dice, 1, sites, edges) for sites, edges in ((1, 0), (7, 4), (3, 2))]
    agent.build(SPACES, critic=False)
    agent.after_update(steps_of(drawn).set("valid", torch.tensor([True, True, False])))
    items = agent.normalize(dict(steps_of(drawn[:2])["observation"]))["sites"]
    for values, part in ((items.values, 0), (items.edges, 1)):
        raw = np.concatenate([seen["sites"][part] for seen, _ in drawn[:2]])
        np.testing.assert_allclose(values, (raw - raw.mean(0)) / raw.std(0), atol=1e-4)


def test_cells_move_as_numbers_would_and_refuse_arithmetic():
    numbers = torch.arange(6).reshape(2, 3)
    cells = cells_of([Cell(np.zeros(count)) for count in range(6)]).reshape(2, 3)
    batch = TensorDict(count=numbers, cells=Ragged.of(cells), batch_size=[2, 3])
    changed = batch.clone()
    changed[0, 1:] = batch[1, :2]
    joined = torch.cat([changed, batch], 1), torch.stack(batch.unbind(1)), batch[numbers > 3]
    for moved in (*joined, batch.reshape(-1)[torch.tensor([4, 0])], batch.split(1)[1], batch):
        assert lengths(moved["cells"])[..., 0].tolist() == moved["count"].tolist()
    misuses = [lambda x: x * 2, torch.Tensor.float, lambda x: torch.cat([x, numbers])]
    misuses += [lambda x: torch.equal(x[0], x[1]), lambda x: x.max(0), lambda x: int(x[0, 0])]
    for misuse in misuses:
        with pytest.raises(PPOError, match="size differs from step to step"):
            misuse(batch["cells"])
