"""Several responses to a prompt: sharing its pass, equal scores, and declined responses."""

import pytest
import torch
from helpers import collect, fit, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from tiny_language import PROMPTS, small_agent, small_prompts
from torch.testing import assert_close

from ppo_lightning import GroupBaseline, PPOWarning
from ppo_lightning.errors import SettingError
from ppo_lightning.language.sharing import distinct, stages


def train(data):
    """The metrics of one rollout, the rollout, and all that was generated for it."""
    seen = {}

    def keep(trainer, _, rollout, __):
        seen.update(rollout=rollout.clone(), samples=trainer.datamodule.samples())

    model = small_ppo(agent=data.pop("agent"), estimator=GroupBaseline(), value_loss=None)
    data = small_prompts(**{"responses_per_prompt": 4} | data)
    (row,) = fit(model, data, [LambdaCallback(on_train_batch_start=keep)], max_epochs=1)
    return row, seen["rollout"], seen["samples"]


def test_a_group_has_one_prompt_and_the_model_reads_it_once():
    agent, read = small_agent(), []
    data = small_prompts(
        prompts=["the film was so so", "so so was the film"], responses_per_prompt=4
    )
    agent.build(data.spaces, critic=False)
    collector, embedding = data.start(agent, 0), agent.policy.network.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: read.append(tuple(inputs[0].shape)))
    batch = next(iter(collector))
    assert batch["group"].tolist() == [[0] * 4] * 4 + [[1] * 4] * 4
    assert distinct(batch["observation"].flatten(1))[1].tolist() == [0] * 4 + [1] * 4
    assert len(distinct(batch["action"])[0]) > 4
    assert read[0] == (2, 5) and {width for _, width in read[1:]} == {1}
    read.clear()
    agent(batch)
    assert read[0] == (2, 5) and [width for _, width in read[1:]] == [3]


def test_a_long_common_opening_gets_a_stage_of_its_own():
    tokens = torch.tensor([[7] * 40 + [row // 2, 1, row, 1] for row in range(4)])
    assert stages(tokens, 42) == [40, 42, 44]
    assert stages(tokens[:, 35:], 7) == [7, 9]


@given(st.lists(st.lists(st.integers(0, 1), min_size=30, max_size=30), min_size=1, max_size=9))
def test_stages_cover_the_columns_and_distinct_rows_rebuild_the_whole(rows):
    tokens = torch.tensor(rows + rows[:1])
    ends = stages(tokens, 20)
    assert ends == sorted(set(ends)) and ends[0] > 0 and ends[-1] == 30
    different, places = distinct(tokens)
    assert different[places].equal(tokens) and len(different) == len(tokens.unique(dim=0))


def flat_for_so(prompt, response):
    return 5.0 if prompt == "so" else float(len(response))


def test_equal_groups_are_counted_and_kept_unless_asked():
    row, rollout, _ = train({"agent": small_agent(), "reward": flat_for_so, "num_envs": 12})
    assert row["groups/equal"] == pytest.approx(1 / 3) and rollout["valid"].any(1).all()


def test_equal_groups_are_refilled_and_still_count_as_steps_and_episodes():
    settings = {"reward": flat_for_so, "num_envs": 12, "drop_equal_groups": True}
    row, rollout, samples = train({"agent": small_agent()} | settings)
    assert rollout["valid"].any(1).all() and len(rollout) == 12
    assert (rollout["reward"].sum(1).view(3, 4).std(1) > 0).all()
    assert row["groups/dropped"] == len(samples) / 4 - 3 >= 1 and row["groups/missing"] == 0
    assert row["env_steps"] == sum(sample["length"] for sample in samples)
    mean = sum(sample["reward"] for sample in samples) / len(samples)
    assert row["episode/return"] == row["reward/flat_for_so"] == pytest.approx(mean)


def test_refilling_gives_up_and_the_run_goes_on():
    settings = {"reward": flat_for_so, "prompts": ["so"], "drop_equal_groups": True}
    with pytest.warns(PPOWarning, match="dropped with its group"):
        row, rollout, samples = train({"agent": small_agent(), "max_refills": 2} | settings)
    assert len(samples) == 3 * 8 and row["groups/missing"] == 2 and not rollout["valid"].any()


def test_a_reward_that_never_tells_responses_apart_is_reported():
    with pytest.warns(PPOWarning, match="last 100 groups all scores were equal"):
        agent = small_agent()
        collect(small_prompts(1, flat_for_so, ["so"], num_envs=200, responses_per_prompt=2), agent)


def test_a_declined_response_is_in_no_loss_no_baseline_and_no_return():
    def reward(prompts, responses):
        return [10, None, 12, 14] * 2

    row, rollout, samples = train({"agent": small_agent(), "reward": reward})
    assert rollout["valid"].any(1).tolist() == [True, False, True, True] * 2
    advantage = GroupBaseline(standardize=False)(rollout)["advantage"][:4, 0]
    assert_close(advantage, torch.tensor([-2.0, 0, 0, 2]))
    assert (row["episode/return"], row["declined/reward"]) == (12, 0.25)
    assert row["env_steps"] == sum(sample["length"] for sample in samples)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"responses_per_prompt": 3}, "num_envs=8 counts responses"),
        ({"drop_equal_groups": True}, "responses_per_prompt of 2 or more"),
        ({"long_prompts": "truncate"}, "not one of"),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        small_prompts(prompts=PROMPTS, **settings)


def test_one_response_to_a_prompt_makes_no_group():
    assert "group" not in collect(agent=small_agent(), data=small_prompts()).keys()
